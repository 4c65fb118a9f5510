#include "common/base/stop_signal.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

namespace gradsum {
namespace {

std::atomic<pid_t> catcher = 0;
std::atomic<int> first_signal = 0;
std::atomic<bool> ends_on_second = false;

void Catch(int signal) {
  int earlier = 0;
  const bool repeated = !first_signal.compare_exchange_strong(earlier, signal);
  if (getpid() != catcher || (repeated && (signal == SIGINT || ends_on_second))) {
    // A container's first process ignores a signal that it has no handler for.
    if (getpid() == 1) _exit(128 + signal);
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
}

void MaskSigterm(int how) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(how, &signals, nullptr);
}

}  // namespace

void CatchStopSignals() {
  catcher = getpid();
  std::signal(SIGTERM, Catch);
  std::signal(SIGINT, Catch);
  if (std::signal(SIGHUP, Catch) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);
  MaskSigterm(SIG_UNBLOCK);
}

void EndOnSecondSignal() { ends_on_second = true; }

int StopSignal() { return first_signal; }

absl::Status StoppedBySignal() {
  if (StopSignal() == SIGINT) return absl::CancelledError("stopped by Ctrl-C");
  return absl::CancelledError(StopSignal() == SIGHUP ? "stopped by SIGHUP" : "stopped by SIGTERM");
}

void DeferStopSignal() {
  if (catcher != 0) MaskSigterm(SIG_BLOCK);
}

}  // namespace gradsum
