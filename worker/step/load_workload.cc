#include "worker/step/load_workload.h"

#include <map>

#include <ATen/ops/empty.h>

#include "common/base/input_error.h"
#include "common/base/status.h"
#include "common/job/home.h"
#include "common/job/suggest.h"
#include "common/tensor/guard.h"
#include "common/weights/state_dict.h"
#include "worker/task/native_workload.h"
#include "worker/task/python_support.h"

namespace gradsum {
namespace {

std::string Origin(const v1::Job& job, const std::string& key) {
  const auto origin = job.origins().find(key);
  return origin != job.origins().end() ? origin->second : key;
}

std::string LoadInto(Workload& workload, const std::filesystem::path& path, bool strict) {
  const std::vector<Workload::Entry> entries = workload.State();
  std::map<const RemoteTable*, at::Tensor> shapes;
  StateDict state;
  for (const Workload::Entry& entry : entries) {
    state.emplace_back(entry.name, entry.tensor);
    if (!entry.remote) continue;
    const at::Tensor shape =
        at::empty({entry.remote->rows(), entry.remote->start().width}, at::kMeta);
    state.back().second = shapes.emplace(entry.remote.get(), shape).first->second;
  }
  std::string unmatched = LoadWeights(path, state, strict);
  for (size_t i = 0; i < entries.size(); ++i) {
    if (entries[i].remote && !state[i].second.is_meta()) entries[i].remote->Load(state[i].second);
  }
  return unmatched;
}

}  // namespace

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
  throw InputError(absl::StrCat(Origin(job, "task"), ": unknown task \"", job.task(), "\"; ",
                                Suggest(job.task(), names),
                                "\na Python task is written FILE.py:Class or module:Class"));
}

std::string LoadStartingWeights(const v1::Job& job, Workload& workload) {
  if (job.init().empty()) return "";
  std::string unmatched;
  const absl::Status status = Guard([&] {
    unmatched = LoadInto(workload, job.folder() / ExpandHome(job.init()), /*strict=*/false);
  });
  ThrowIfError(WithContext(status, Origin(job, "init")));
  return unmatched;
}

void LoadAllWeights(const std::filesystem::path& path, Workload& workload) {
  LoadInto(workload, path, /*strict=*/true);
}

}  // namespace gradsum
