#include "worker/model/load_workload.h"

#include <string>
#include <vector>

#include <absl/strings/str_cat.h>

#include "common/base/input_error.h"
#include "common/config/origins.h"
#include "common/config/suggest.h"
#include "worker/task/native_workload.h"
#include "worker/task/python_support.h"

namespace gradsum {

std::unique_ptr<Workload> LoadWorkload(const v1::Job& job, const TaskRegistry& tasks,
                                       c10::Device device, int loaders) {
  if (const auto found = tasks.factories().find(job.task()); found != tasks.factories().end()) {
    return MakeNativeWorkload(job, found->second, device, loaders);
  }
  if (tasks.python != nullptr && IsPythonTask(job.task())) {
    return tasks.python->load(job, device, loaders);
  }
  std::vector<std::string> names;
  for (const auto& [name, unused] : tasks.factories()) names.push_back(name);
  throw InputError(absl::StrCat(OriginOf(job, "task"), ": unknown task \"", job.task(), "\"; ",
                                Suggest(job.task(), names),
                                "\na Python task is written FILE.py:Class or module:Class"));
}

}  // namespace gradsum
