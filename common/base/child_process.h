#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

namespace gradsum {

// Another gradsum process that must not outlive this one. Not thread-safe.
class ChildProcess {
 public:
  static constexpr int kInheritedFd = 3;
  static constexpr char kParentFlag[] = "--parent-pid";

  // Runs `command` with kParentFlag added, which the child passes to DieWithParent. `fd`, if any,
  // becomes its kInheritedFd. Call this on the main thread: the child dies with the calling thread.
  static absl::StatusOr<std::unique_ptr<ChildProcess>> Start(std::vector<std::string> command,
                                                             int fd = -1);

  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  // Kills the child if it is still running.
  ~ChildProcess();

  // Nothing if it is still running at the deadline. Otherwise OK for exit code 0, or an error that
  // says how it ended.
  std::optional<absl::Status> WaitUntil(absl::Time deadline);

  // Any thread may call these three. IsFrozen means that the child is there, stopped by a signal.
  bool IsFrozen() const;
  // False again once WaitUntil has seen the child end.
  bool HasJustEnded() const;
  void Kill() const;

 private:
  explicit ChildProcess(pid_t pid) : pid_(pid) {}

  const pid_t pid_;
  std::optional<absl::Status> ending_;
};

// Has the kernel kill this process when `parent` ends, however that happens.
void DieWithParent(pid_t parent);

// Pointers into `words`, followed by a null pointer.
std::vector<char*> ToArgv(std::vector<std::string>& words);

}  // namespace gradsum
