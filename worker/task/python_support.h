#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "worker/task/registry.h"

namespace c10 {
struct Device;
}

namespace gradsum {

namespace v1 {
class Job;
}
class Workload;

// What the gradsum Python package gives the commands that it runs.
struct PythonSupport {
  // The command line that runs `gradsum` under the same interpreter.
  std::vector<std::string> command;
  std::function<std::unique_ptr<Workload>(const v1::Job&, const c10::Device&, int loaders)> load;
};

// FILE.py:Class or module:Class. A bare FILE.py counts too, to get Python's advice.
bool IsPythonTask(const std::string& task);

// If `task` needs Python and this process has none, starts this command again under
// $GRADSUM_PYTHON, or else its build folder's interpreter, or else python3. Then it returns only on
// failure.
// `subcommand` is the gradsum command that this program stands for, or empty.
absl::Status EnsurePythonFor(const std::string& task, const TaskRegistry& tasks,
                             const std::string& subcommand);

// The command line that runs this program again, as `gradsum` if it is under Python.
std::vector<std::string> SelfCommand(const TaskRegistry& tasks, const std::string& subcommand);

}  // namespace gradsum
