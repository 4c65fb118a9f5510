#include "tests/end_to_end/harness/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <exception>
#include <iostream>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>

#include <absl/strings/str_split.h>
#include <gtest/gtest.h>

namespace gradsum::test {
namespace {

Args ChildEnvironment(const Environment& additions) {
  Args entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    const std::string name = text.substr(0, text.find('='));
    if (name.ends_with("_proxy") || name.ends_with("_PROXY") || name == "GRADSUM_TOKEN" ||
        additions.contains(name)) {
      continue;
    }
    entries.push_back(text);
  }
  for (const auto& [name, value] : additions) entries.emplace_back(name).append("=").append(value);
  return entries;
}

std::vector<char*> NullTerminated(Args& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

int CreateLog(const std::filesystem::path& path) {
  const int fd = open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  if (fd < 0) throw std::system_error(errno, std::generic_category(), path);
  return fd;
}

}  // namespace

Args Concat(Args first, const Args& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void WaitUntil(const std::string& event, const std::function<bool()>& done) {
  const auto deadline = std::chrono::steady_clock::now() + kDeadline;
  while (!done()) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw std::runtime_error("timed out waiting for " + event);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

Process::Process(Args command, const Options& options) : command_(std::move(command)) {
  // The child of a process with threads may not allocate, so all is prepared here.
  Args environment = ChildEnvironment(options.environment);
  const std::vector<char*> argv = NullTerminated(command_);
  const std::vector<char*> envp = NullTerminated(environment);
  const int out = CreateLog(logs_.path() / "stdout");
  const int err = CreateLog(logs_.path() / "stderr");

  pid_ = fork();
  if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (pid_ == 0) {
    setpgid(0, 0);
    // A test that crashes or times out runs no destructor.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(options.stdout_fd >= 0 ? options.stdout_fd : out, STDOUT_FILENO);
    dup2(err, STDERR_FILENO);
    execvpe(argv[0], argv.data(), envp.data());
    _exit(127);
  }
  // Also here, so that the group exists whichever process runs first.
  setpgid(pid_, pid_);
  close(out);
  close(err);
}

Process::~Process() {
  if (!Exited()) {
    kill(-pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  if (!testing::Test::HasFailure() && std::uncaught_exceptions() == 0) return;
  std::cerr << "\n$ " << CommandLine() << "\n["
            << (exit_code_ ? "exit " + std::to_string(*exit_code_) : "was still running")
            << "]\n[stdout]\n"
            << Stdout() << "[stderr]\n"
            << Stderr();
}

int Process::Wait() {
  WaitUntil("the end of " + CommandLine(), [&] { return Exited(); });
  return exit_code_.value_or(-1);
}

void Process::Await(const std::string& event, const std::function<bool()>& done) {
  WaitUntil(event, [&] {
    const bool exited = Exited();
    if (done()) return true;
    if (exited) throw std::runtime_error(CommandLine() + " exited before " + event);
    return false;
  });
}

void Process::AwaitLog(const std::string& text, int times) {
  Await('"' + text + "\" in the log", [&] {
    return std::vector<std::string>(absl::StrSplit(Stderr(), text)).size() >
           static_cast<size_t>(times);
  });
}

void Process::Signal(int signal) {
  if (!Exited()) kill(pid_, signal);
}

void Process::Kill() {
  Signal(SIGKILL);
  Wait();
}

bool Process::Exited() {
  int status = 0;
  if (!exit_code_ && waitpid(pid_, &status, WNOHANG) == pid_) {
    exit_code_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return exit_code_.has_value();
}

std::string Process::CommandLine() const {
  std::string line;
  for (const std::string& word : command_) line.append(line.empty() ? "" : " ").append(word);
  return line;
}

}  // namespace gradsum::test
