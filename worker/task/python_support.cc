#include "worker/task/python_support.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <system_error>

#include "common/base/child_process.h"
#include "common/base/launch.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"

namespace gradsum {
namespace {

// A program in a build folder brings the package that was built with it, so the two always match.
std::string ChoosePython(const std::filesystem::path& program) {
  const std::filesystem::path built = program.parent_path().parent_path() / "python";
  std::error_code installed;
  const std::string builders = std::filesystem::read_symlink(built / "interpreter", installed);
  if (!installed) {
    const char* path = std::getenv("PYTHONPATH");
    const std::string both =
        path != nullptr ? absl::StrCat(built.string(), ":", path) : built.string();
    setenv("PYTHONPATH", both.c_str(), /*replace=*/1);
  }
  if (const char* chosen = std::getenv("GRADSUM_PYTHON")) return chosen;
  return installed ? "python3" : builders;
}

}  // namespace

bool IsPythonTask(const std::string& task) {
  return task.find(':') != std::string::npos || task.ends_with(".py");
}

absl::Status EnsurePythonFor(const std::string& task, const TaskRegistry& tasks,
                             const std::string& subcommand) {
  if (!IsPythonTask(task) || tasks.python != nullptr || tasks.factories().contains(task)) {
    return absl::OkStatus();
  }
  const Launch launch = Launch::OfThisProcess();
  // -P keeps the working directory off sys.path, where a file could shadow a package.
  std::vector<std::string> command = {ChoosePython(launch.program), "-P", "-m", "gradsum"};
  if (!subcommand.empty()) command.push_back(subcommand);
  command.insert(command.end(), launch.words.begin() + 1, launch.words.end());

  // Otherwise list(set(names)) would have another order, and so other class ids, on each device.
  setenv("PYTHONHASHSEED", "0", /*replace=*/0);
  DeferStopSignal();
  execvp(command[0].c_str(), ToArgv(command).data());
  return BadInput("the task \"", task, "\" needs Python, but ", command[0],
                  " can't be run: ", strerror(errno),
                  ". Set GRADSUM_PYTHON to an interpreter that has the gradsum package");
}

std::vector<std::string> SelfCommand(const TaskRegistry& tasks, const std::string& subcommand) {
  std::vector<std::string> command = tasks.python != nullptr
                                         ? tasks.python->command
                                         : std::vector{Launch::OfThisProcess().program.string()};
  if (!subcommand.empty()) command.push_back(subcommand);
  return command;
}

}  // namespace gradsum
