#include <sys/mman.h>
#include <unistd.h>

#include <functional>
#include <numeric>
#include <optional>
#include <string>

#include "common/base/input_error.h"
#include "tests/fuzz/require.h"
#include "tests/worker/classify/idx_bytes.h"
#include "worker/classify/idx_file.h"

namespace gradsum::test {
namespace {

// What the reader finds in a file of these bytes, written as a plain IDX file.
std::optional<std::string> Read(const std::string& bytes) {
  static const int file = memfd_create("idx", 0);
  Require(ftruncate(file, 0) == 0 && pwrite(file, bytes.data(), bytes.size(), 0) == ssize(bytes),
          "the input can be put in a file");
  const std::string path = "/proc/self/fd/" + std::to_string(file);
  try {
    const auto [shape, values] = ReadIdxFile(path);
    Require(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()) ==
                std::ssize(values),
            "the values fill the shape");
    return IdxBytes({shape.begin(), shape.end()}, values);
  } catch (const InputError& error) {
    const std::string message = error.what();
    Require(message.starts_with(path), "an error names the file");
    Require(message.find("cannot read") == std::string::npos, "bad contents are no I/O error");
    return std::nullopt;
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string bytes(data, data + size);
  const std::optional<std::string> found = Read(bytes);
  if (bytes.starts_with("\x1f\x8b")) return 0;
  Require(!found || found == bytes, "the array is all that the file holds");
  // A changed gzip stream seldom keeps a right checksum, so make sound ones too.
  Require(Read(Gzipped(bytes)) == found, "gzip makes no difference");
  return 0;
}

}  // namespace gradsum::test
