#include "common/base/checksum.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <memory>
#include <system_error>
#include <vector>

#include <absl/strings/str_cat.h>
#include <xxhash.h>

#include "common/base/unique_fd.h"

namespace gradsum {
namespace {

// Small enough to be hashed out of the processor's cache.
constexpr size_t kBlockBytes = 256 << 10;

std::string Hex(uint64_t hash) { return absl::StrCat(absl::Hex(hash, absl::kZeroPad16)); }

}  // namespace

std::string Checksum(absl::string_view bytes) {
  return Hex(XXH3_64bits(bytes.data(), bytes.size()));
}

absl::StatusOr<FileSummary> Summarize(const std::filesystem::path& path, int64_t start) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid() || lseek(file.get(), start, SEEK_SET) < 0) return ReadError(path);
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state(XXH3_createState(),
                                                                       XXH3_freeState);
  XXH3_64bits_reset(state.get());
  std::vector<char> block(kBlockBytes);
  int64_t bytes = 0;
  while (const ssize_t count = read(file.get(), block.data(), block.size())) {
    if (count < 0) return ReadError(path);
    XXH3_64bits_update(state.get(), block.data(), count);
    bytes += count;
  }
  return FileSummary{.bytes = bytes, .checksum = Hex(XXH3_64bits_digest(state.get()))};
}

absl::Status ReadError(const std::filesystem::path& path) {
  const std::string reason = std::generic_category().message(errno);
  return absl::DataLossError(absl::StrCat("cannot read ", path.string(), ": ", reason));
}

}  // namespace gradsum
