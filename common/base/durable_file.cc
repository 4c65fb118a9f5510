#include "common/base/durable_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_format.h>

#include "common/base/status.h"
#include "common/base/unique_fd.h"

namespace gradsum {
namespace {

// Never kInvalidArgument, which would blame the user.
absl::Status WriteError(const std::filesystem::path& path) {
  return absl::InternalError(
      absl::StrCat("cannot write ", path.string(), ": ", std::generic_category().message(errno)));
}

}  // namespace

absl::Status Sync(const std::filesystem::path& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  // EINVAL comes from file systems that have nothing to flush.
  if (file.valid() && (fsync(file.get()) == 0 || errno == EINVAL)) return absl::OkStatus();
  return WriteError(path);
}

absl::Status WriteDurably(const std::filesystem::path& path, absl::string_view text) {
  const std::filesystem::path partial = path.string() + ".partial";
  const absl::Cleanup remove_partial = [&] { unlink(partial.c_str()); };
  std::ofstream file(partial, std::ios::binary);
  file << text;
  file.close();
  if (!file) return WriteError(path);
  GRADSUM_RETURN_IF_ERROR(Sync(partial));
  if (std::rename(partial.c_str(), path.c_str()) != 0) return WriteError(path);
  return Sync(path.parent_path() / ".");
}

absl::Status CheckRoom(const std::filesystem::path& folder, int64_t bytes) {
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space(folder, error);
  // Some network file systems report no size at all.
  if (error || space.capacity == 0 || std::cmp_greater_equal(space.available, bytes)) {
    return absl::OkStatus();
  }
  constexpr double kMebibyte = 1 << 20;
  return absl::ResourceExhaustedError(
      absl::StrFormat("it needs %.1f MiB, and the disk has %.1f MiB free", bytes / kMebibyte,
                      space.available / kMebibyte));
}

}  // namespace gradsum
