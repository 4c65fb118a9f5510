#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "gradsum/v1/model.pb.h"

namespace gradsum {

// Writes a safetensors file piece by piece, in any order, so that a model never has to be in
// memory whole. The file appears at its path only on Finish. Not thread-safe.
class SafetensorsWriter {
 public:
  // A tensor is stored once under each of its names.
  static absl::StatusOr<std::unique_ptr<SafetensorsWriter>> Create(
      const std::filesystem::path& path, const std::vector<v1::TensorSpec>& tensors);

  // Removes an unfinished file.
  ~SafetensorsWriter();

  // Stores `bytes` at byte `offset` within tensors[tensor].
  absl::Status Write(int tensor, int64_t offset, absl::string_view bytes);

  // Checks that every byte was written, syncs the file and moves it into place.
  absl::Status Finish();

 private:
};

}  // namespace gradsum
