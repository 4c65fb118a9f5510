#include "server/run_folder/folder_claim.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstring>

#include "common/base/log.h"
#include "common/base/status.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

UniqueFd OpenFolder(const fs::path& path) {
  return UniqueFd(open(path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
}

// The lock is on a file, because NFS locks only what is open for writing. The kernel releases the
// lock however the server ends.
UniqueFd OpenLock(const UniqueFd& folder) {
  return UniqueFd(openat(folder.get(), ".lock", O_RDWR | O_CREAT | O_CLOEXEC, 0666));
}

}  // namespace

absl::StatusOr<FolderClaim> FolderClaim::Take(const fs::path& name, bool lock) {
  std::error_code error;
  fs::create_directories(name, error);
  if (error) return BadInput("--out ", name.string(), " can't be a folder: ", error.message());
  FolderClaim claim;
  claim.folder_ = OpenFolder(name);
  claim.lock_ = OpenLock(claim.folder_);
  if (!claim.lock_.valid()) {
    return BadInput("--out ", name.string(), " can't be written: ", strerror(errno));
  }
  if (lock && flock(claim.lock_.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) {
      // Not bad input: that server may be stopping, so a retry can work.
      return absl::UnavailableError(
          absl::StrCat("--out ", name.string(), " is in use by another server"));
    }
    return BadInput("--out ", name.string(), " can't be locked (", strerror(errno), "), so two ",
                    "jobs could mix in it. Choose another file system, or pass --no-lock if you ",
                    "are sure that no other job uses it");
  }
  claim.path_ = absl::StrCat("/proc/self/fd/", claim.folder_.get(), "/.");
  claim.Rename(name.has_filename() ? name : name.parent_path());
  return claim;
}

void FolderClaim::Rename(const fs::path& name) {
  std::error_code ignored;
  absolute_ = fs::absolute(name, ignored);
  ShowPathAs(path_, name);
}

bool FolderClaim::Follow() {
  std::error_code error;
  if (fs::equivalent(path_, absolute_, error)) return false;
  const fs::path now = fs::read_symlink(path_.parent_path(), error);
  if (fs::equivalent(path_, now, error)) {
    LogWarning(absl::StrCat("the run folder has moved, and the run goes on in ", now.string()));
    Rename(now);
    return false;
  }
  struct stat facts = {};
  if (fstat(folder_.get(), &facts) == 0 ? facts.st_nlink > 0 : errno != ESTALE) return false;
  fs::path fresh = absolute_;
  for (int copy = 2; fs::exists(fs::symlink_status(fresh, error)); ++copy) {
    fresh = absl::StrCat(absolute_.string(), ".", copy);
  }
  if (!fs::create_directories(fresh, error)) return false;
  dup3(OpenFolder(fresh).get(), folder_.get(), O_CLOEXEC);
  lock_ = OpenLock(folder_);
  flock(lock_.get(), LOCK_EX | LOCK_NB);
  LogWarning(absl::StrCat("the run folder is gone, so the run goes on in a new ", fresh.string()));
  Rename(fresh);
  return true;
}

}  // namespace gradsum
