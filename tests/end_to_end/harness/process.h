#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/scratch_dir.h"

namespace gradsum::test {

using Args = std::vector<std::string>;
using Environment = std::map<std::string, std::string>;

Args Concat(Args first, const Args& second);

// Only a hang should reach it, even on a busy machine.
inline constexpr std::chrono::seconds kDeadline{90};

// Polls until `done`. Throws, and so fails the test, after kDeadline.
void WaitUntil(const std::string& event, const std::function<bool()>& done);

// A child process. On destruction it is killed with its own children if it still runs, and its
// output is printed if the test has failed.
class Process {
 public:
  struct Options {
    // Added to this process's environment, whose proxy settings and token are never passed on.
    Environment environment;
    // Standard output goes here instead of to Stdout().
    int stdout_fd = -1;
  };

  Process(Args command, const Options& options);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }

  // The exit code, as a shell gives it: 128 + N after signal N, and 127 if there is no such
  // program.
  int Wait();

  // As WaitUntil, but gives up as soon as this process has exited.
  void Await(const std::string& event, const std::function<bool()>& done);

  // Waits until standard error has had `text` this many times.
  void AwaitLog(const std::string& text, int times = 1);

  // To this process alone.
  void Signal(int signal);

  // Sends SIGKILL to this process alone, and waits for it.
  void Kill();

  std::string Stdout() const { return ReadFile(logs_.path() / "stdout"); }
  std::string Stderr() const { return ReadFile(logs_.path() / "stderr"); }

 private:
  bool Exited();
  std::string CommandLine() const;

  Args command_;
  ScratchDir logs_;
  pid_t pid_ = 0;
  std::optional<int> exit_code_;
};

}  // namespace gradsum::test
