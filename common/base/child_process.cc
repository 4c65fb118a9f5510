#include "common/base/child_process.h"

#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include "common/base/log.h"

namespace gradsum {
namespace {

absl::Status Ending(pid_t pid, int wait_status) {
  if (WIFSIGNALED(wait_status)) {
    return absl::AbortedError(absl::StrCat("process ", pid, " was ended by signal ",
                                           WTERMSIG(wait_status), " (",
                                           strsignal(WTERMSIG(wait_status)), ")"));
  }
  if (WEXITSTATUS(wait_status) == 0) return absl::OkStatus();
  const int code = WEXITSTATUS(wait_status);
  return {
      code == kBadInputExitCode ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kAborted,
      absl::StrCat("process ", pid, " exited with code ", code)};
}

bool IsInState(pid_t pid, int state) {
  siginfo_t facts = {};
  return waitid(P_PID, pid, &facts, state | WNOHANG | WNOWAIT) == 0 && facts.si_pid == pid;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ChildProcess>> ChildProcess::Start(std::vector<std::string> command,
                                                                  int fd) {
  command.push_back(absl::StrCat(kParentFlag, "=", getpid()));
  const std::vector<char*> argv = ToArgv(command);

  // Not fork: gRPC and CUDA may already be running.
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (fd >= 0) posix_spawn_file_actions_adddup2(&actions, fd, kInheritedFd);
  pid_t pid = 0;
  const int error = posix_spawn(&pid, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    return absl::InternalError(absl::StrCat("can't start ", command[0], ": ", strerror(error)));
  }
  return std::unique_ptr<ChildProcess>(new ChildProcess(pid));
}

ChildProcess::~ChildProcess() {
  if (ending_) return;
  Kill();
  waitpid(pid_, nullptr, 0);
}

std::optional<absl::Status> ChildProcess::WaitUntil(absl::Time deadline) {
  // waitpid has no timeout, and pidfd_open is missing from older cluster kernels.
  while (!ending_) {
    int wait_status = 0;
    if (waitpid(pid_, &wait_status, WNOHANG) != 0) {
      ending_ = Ending(pid_, wait_status);
    } else if (absl::Now() >= deadline) {
      break;
    } else {
      absl::SleepFor(absl::Milliseconds(5));
    }
  }
  return ending_;
}

bool ChildProcess::IsFrozen() const { return IsInState(pid_, WSTOPPED); }

bool ChildProcess::HasJustEnded() const { return IsInState(pid_, WEXITED); }

void ChildProcess::Kill() const { kill(pid_, SIGKILL); }

void DieWithParent(pid_t parent) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) raise(SIGKILL);
}

std::vector<char*> ToArgv(std::vector<std::string>& words) {
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  return argv;
}

}  // namespace gradsum
