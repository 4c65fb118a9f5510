#include "worker/step/model_warnings.h"

#include "common/weights/name_list.h"

namespace gradsum {

void ModelWarnings::Add(const std::vector<std::string>& warnings) {
  warnings_.insert(warnings.begin(), warnings.end());
}

void ModelWarnings::ChangesParameters(const std::vector<std::string>& names) {
  const std::string list = ListNew(names);
  if (list.empty()) return;
  warnings_.insert("forward changes parameters in place: " + list +
                   ". The servers don't see that, so the result may differ from one device's. " +
                   "Make a frozen one a buffer, and constrain a trained one out of place");
}

void ModelWarnings::ChangesLocalBuffers(const std::vector<std::string>& names) {
  const std::string list = ListNew(names);
  if (list.empty()) return;
  warnings_.insert("forward changes buffers that are not in the state_dict: " + list +
                   ". Each device keeps its own, and no checkpoint has them, so the result may " +
                   "differ from one device's. Unless they are caches, use persistent=True");
}

void ModelWarnings::CompilesBatchNorm() {
  warnings_.insert(
      "torch.compile is off in training, as compiled BatchNorm can't use the whole batch's "
      "statistics; to keep it on, set group_size in the job");
}

void ModelWarnings::EvaluatesUntrackedBatchNorm(const std::string& layer) {
  warnings_.insert("BatchNorm " + layer + " has no running statistics, so evaluation depends on " +
                   "how the devices share the samples; set group_size in the job, or use " +
                   "track_running_stats=True");
}

void ModelWarnings::AddTo(v1::Report& report) const {
  for (const std::string& warning : warnings_) report.add_warnings(warning);
}

std::string ModelWarnings::ListNew(const std::vector<std::string>& names) {
  std::vector<std::string> quoted;
  for (const std::string& name : names) {
    if (covered_.insert(name).second) quoted.push_back('"' + name + '"');
  }
  return ListNames(quoted);
}

}  // namespace gradsum
