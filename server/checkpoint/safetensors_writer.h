#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "common/serialization/file_notes.h"
#include "gradsum/v1/model.pb.h"

namespace gradsum {

// Writes a safetensors file piece by piece, in any order, so that a model never has to be in
// memory whole. The file appears at its path only on Finish. Not thread-safe.
class SafetensorsWriter {
 public:
  // A tensor is stored once under each of its names. If `notes` has kChecksumNote, Finish fills it
  // in.
  static absl::StatusOr<std::unique_ptr<SafetensorsWriter>> Create(
      const std::filesystem::path& path, const std::vector<v1::TensorSpec>& tensors,
      const FileNotes& notes = {});

  SafetensorsWriter(const SafetensorsWriter&) = delete;
  SafetensorsWriter& operator=(const SafetensorsWriter&) = delete;

  // Removes an unfinished file.
  ~SafetensorsWriter();

  // Stores `bytes` at byte `offset` within tensors[tensor].
  absl::Status Write(int tensor, int64_t offset, absl::string_view bytes);

  // Checks that every byte was written, syncs the file and moves it into place.
  absl::Status Finish();

 private:
  struct Tensor {
    std::string name;
    int64_t bytes = 0;
    // Where each name's copy starts, from the end of the header.
    std::vector<int64_t> starts;
    // [begin, end) of each Write. A mere count would let a repeated piece hide a missing one.
    std::vector<std::pair<int64_t, int64_t>> written;
  };

  explicit SafetensorsWriter(const std::filesystem::path& path);

  // Fills tensors_ and returns the bytes that go before the data.
  absl::StatusOr<std::string> LayOut(const std::vector<v1::TensorSpec>& specs,
                                     const FileNotes& notes);
  absl::Status WriteAt(int64_t position, absl::string_view bytes);
  absl::Status CheckComplete();

  std::filesystem::path path_;
  std::filesystem::path temporary_path_;
  // Open for as long as the temporary file exists.
  int file_ = -1;
  int64_t header_bytes_ = 0;
  // Where the checksum goes in the header, or 0.
  int64_t checksum_place_ = 0;
  std::vector<v1::TensorSpec> specs_;
  std::vector<Tensor> tensors_;
};

}  // namespace gradsum
