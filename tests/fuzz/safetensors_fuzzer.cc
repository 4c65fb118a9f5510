#include <cstring>
#include <sstream>
#include <string>
#include <vector>

#include "common/base/input_error.h"
#include "common/layout/tensor_spec.h"
#include "common/serialization/safetensors_header.h"
#include "tests/fuzz/require.h"

namespace gradsum::test {
namespace {

void Check(const std::string& start, int64_t file_bytes) {
  std::istringstream file(start);
  std::vector<SafetensorsEntry> entries;
  try {
    entries = ReadSafetensorsHeader(file, file_bytes);
  } catch (const InputError&) {
    return;
  }
  int64_t header_bytes = 0;
  std::memcpy(&header_bytes, start.data(), sizeof header_bytes);
  int64_t covered = sizeof header_bytes + header_bytes;
  for (const auto& [spec, begin, end] : entries) {
    Require(spec.names_size() == 1 && ElementBytes(spec.dtype()) > 0, "a name and a known dtype");
    for (const int64_t extent : spec.shape()) Require(extent >= 0, "no negative extent");
    Require(begin == covered, "each entry begins where the last one ends");
    Require(end - begin == ByteCount(spec), "an entry is as long as its shape needs");
    covered = end;
  }
  Require(covered == file_bytes, "the entries cover the rest of the file");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::string bytes(data, data + size);
  Check(bytes, std::ssize(bytes));

  // Most changes to a file spoil its header's length. So the input is also read as the size of the
  // data, which may then be huge, and a header whose length is put right.
  uint64_t data_bytes = 0;
  if (size < sizeof data_bytes) return 0;
  const uint64_t header_bytes = size - sizeof data_bytes;
  std::memcpy(&data_bytes, data, sizeof data_bytes);
  std::memcpy(bytes.data(), &header_bytes, sizeof header_bytes);
  Check(bytes, size + data_bytes % (uint64_t{1} << 62));
  return 0;
}

}  // namespace gradsum::test
