#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/types/span.h>

#include "common/serialization/safetensors_header.h"

namespace gradsum {

// Reads a safetensors file piece by piece, in any order. Not thread-safe.
class SafetensorsReader {
 public:
  static absl::StatusOr<SafetensorsReader> Open(const std::filesystem::path& path);
  // A reader with no tensors.
  SafetensorsReader() = default;

  const FileNotes& notes() const { return notes_; }

  // Fills `bytes` from byte `offset` within the tensor that has the first name of `spec`.
  // kDataLoss if the file has no such tensor of that shape and dtype.
  absl::Status Read(const v1::TensorSpec& spec, int64_t offset, absl::Span<char> bytes);

  bool Has(const v1::TensorSpec& spec) const { return entries_.contains(spec.names(0)); }
  // The type that the file has for the first name of `spec`, or DTYPE_UNSPECIFIED.
  v1::Dtype TypeOf(const v1::TensorSpec& spec) const;
  // In the order of their names.
  std::vector<v1::TensorSpec> Tensors() const;

 private:
  std::filesystem::path path_;
  std::ifstream file_;
  FileNotes notes_;
  std::map<std::string, SafetensorsEntry> entries_;
};

}  // namespace gradsum
