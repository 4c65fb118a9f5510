#include "worker/task/python_support.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "common/base/child_process.h"
#include "common/base/launch.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"

namespace gradsum {

bool IsPythonTask(const std::string& task) {
  return task.find(':') != std::string::npos || task.ends_with(".py");
}

absl::Status EnsurePythonFor(const std::string& task, const TaskRegistry& tasks,
                             const std::string& subcommand) {
  if (!IsPythonTask(task) || tasks.python != nullptr || tasks.factories().contains(task)) {
    return absl::OkStatus();
  }
  const char* chosen = std::getenv("GRADSUM_PYTHON");
  // -P keeps the working directory off sys.path, where a file could shadow a package.
  std::vector<std::string> command = {chosen != nullptr ? chosen : GRADSUM_PYTHON, "-P", "-m",
                                      "gradsum"};
  if (!subcommand.empty()) command.push_back(subcommand);
  const std::vector<std::string> own = Launch::OfThisProcess().words;
  command.insert(command.end(), own.begin() + 1, own.end());

  // The package that was built with this program comes first, so that the two always match.
  const char* path = std::getenv("PYTHONPATH");
  const std::string python_path =
      path != nullptr ? absl::StrCat(GRADSUM_PYTHON_PATH, ":", path) : GRADSUM_PYTHON_PATH;
  setenv("PYTHONPATH", python_path.c_str(), /*replace=*/1);
  // Otherwise list(set(names)) would have another order, and so other class ids, on each device.
  setenv("PYTHONHASHSEED", "0", /*replace=*/0);
  DeferStopSignal();
  execvp(command[0].c_str(), ToArgv(command).data());
  return BadInput("the task \"", task, "\" needs Python, but ", command[0],
                  " can't be run: ", strerror(errno),
                  ". Set GRADSUM_PYTHON to an interpreter that has torch");
}

std::vector<std::string> SelfCommand(const TaskRegistry& tasks, const std::string& subcommand) {
  std::vector<std::string> command = tasks.python != nullptr
                                         ? tasks.python->command
                                         : std::vector{Launch::OfThisProcess().program.string()};
  if (!subcommand.empty()) command.push_back(subcommand);
  return command;
}

}  // namespace gradsum
