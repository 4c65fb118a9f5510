#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>

namespace gradsum {

class Task;
class TaskArgs;
struct PythonSupport;

// The tasks that a program can run, by the name that a job's `task` gives.
class TaskRegistry {
 public:
  using Factory = std::function<std::unique_ptr<Task>(const TaskArgs&)>;

  // T is a Task that is constructed from the job's TaskArgs.
  template <typename T>
  void Add(const std::string& name) {
    Add(name, [](const TaskArgs& args) { return std::make_unique<T>(args); });
  }
  void Add(const std::string& name, Factory factory) { factories_[name] = std::move(factory); }

  const std::map<std::string, Factory>& factories() const { return factories_; }

  // Set where the program runs under Python, and so can run Python tasks itself.
  const PythonSupport* python = nullptr;

 private:
  std::map<std::string, Factory> factories_;
};

}  // namespace gradsum
