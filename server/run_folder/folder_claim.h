#pragma once

#include <filesystem>

#include <absl/status/statusor.h>

#include "common/base/unique_fd.h"

namespace gradsum {

// One process's hold on a folder, which lasts through a rename: whatever is then given the old name
// is another folder. Not thread-safe.
class FolderClaim {
 public:
  // Creates the folder if need be. With `lock`, kUnavailable if another process holds the folder.
  static absl::StatusOr<FolderClaim> Take(const std::filesystem::path& name, bool lock);

  // A path that leads to the folder even after a move. Logs show the folder's name instead.
  const std::filesystem::path& path() const { return path_; }

  // Finds the folder's new name if it has moved. If it was deleted, as by a move to another disk,
  // makes a new one for `path`, and returns true.
  bool Follow();

 private:
  FolderClaim() = default;
  void Rename(const std::filesystem::path& name);

  // A task may change the working directory.
  std::filesystem::path absolute_;
  std::filesystem::path path_;
  UniqueFd folder_;
  UniqueFd lock_;
};

}  // namespace gradsum
