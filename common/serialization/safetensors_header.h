#pragma once

#include <cstdint>
#include <istream>
#include <vector>

#include "common/serialization/file_notes.h"
#include "gradsum/v1/model.pb.h"

namespace gradsum {

struct SafetensorsEntry {
  v1::TensorSpec spec;
  // Positions in the file.
  int64_t begin = 0;
  int64_t end = 0;
};

// Reads the header from the start of `file`. The entries are in the file's order, are as long as
// their shapes need, and exactly cover the rest of the file. Otherwise throws an InputError.
std::vector<SafetensorsEntry> ReadSafetensorsHeader(std::istream& file, int64_t file_bytes,
                                                    FileNotes* notes = nullptr);

// Covers the tensors' names, types and shapes, and `data`, the checksum of all that follows the
// header.
std::string ContentChecksum(const std::vector<v1::TensorSpec>& tensors, const std::string& data);

}  // namespace gradsum
