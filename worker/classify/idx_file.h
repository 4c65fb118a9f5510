#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace gradsum {

// Every device keeps the whole array in memory.
inline constexpr int64_t kMaxIdxGibibytes = 4;

struct IdxArray {
  std::vector<int64_t> shape;
  // Row-major.
  std::vector<uint8_t> values;
};

// Reads an IDX file of unsigned bytes, plain or gzipped. Memory grows with the data that is there,
// not with what the header claims. Throws an InputError that names the file and the cause.
IdxArray ReadIdxFile(const std::filesystem::path& path);

}  // namespace gradsum
