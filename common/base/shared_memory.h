#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include <absl/status/statusor.h>

#include "common/base/bytes.h"
#include "common/base/unique_fd.h"

namespace gradsum {

// An empty file in memory that can only grow, so that no process that maps it can be made to crash
// by another. Unlike a file in /dev/shm, it can't be left behind or run into a container's limit.
absl::StatusOr<UniqueFd> NewMemoryFile();

// The path by which this user's other processes can open a memory file, while it is open here.
std::string PathOfMemoryFile(const UniqueFd& file);
absl::StatusOr<UniqueFd> OpenMemoryFile(const std::string& path);

// A whole memory file, mapped for reading and writing.
class SharedMemory {
 public:
  // First grows the file to `least_bytes`.
  static absl::StatusOr<std::shared_ptr<SharedMemory>> Map(UniqueFd file, size_t least_bytes = 0);

  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  const UniqueFd& file() const { return file_; }
  int fd() const { return file_.get(); }
  MutableBytes bytes() const { return bytes_; }

 private:
  SharedMemory(UniqueFd file, MutableBytes bytes) : file_(std::move(file)), bytes_(bytes) {}

  const UniqueFd file_;
  const MutableBytes bytes_;
};

}  // namespace gradsum
