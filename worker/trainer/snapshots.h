#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "gradsum/v1/state.pb.h"
#include "worker/model/task_runner.h"
#include "worker/trainer/job_optimizer.h"

namespace gradsum {

// Copies a device's whole state out as a snapshot, and loads one in its place. Methods throw, and
// need gradients off.
class Snapshots {
 public:
  // `optimizer` is null if the task has its own. `hashes` are those of the untrained tensors.
  Snapshots(TaskRunner& runner, JobOptimizer* optimizer, std::vector<uint64_t>& hashes)
      : runner_(runner), optimizer_(optimizer), hashes_(hashes) {}

  // Gives `send` all parts but the last.
  void Save(const v1::SnapshotRequest& request, const std::function<void(v1::SnapshotPart)>& send);

  // The device's state is of no use from the header until the last part.
  void Load(const v1::SnapshotPart& part);

 private:
  void BeginLoading(const v1::SnapshotHeader& header);
  void LoadBytes(absl::string_view bytes);
  void LoadTensor(const v1::TensorSpec& spec, bool is_in_model, std::string bytes);
  void EndLoading();

  TaskRunner& runner_;
  JobOptimizer* const optimizer_;
  std::vector<uint64_t>& hashes_;

  // The snapshot that is being loaded.
  struct Loading {
    v1::SnapshotHeader header;
    // Where each tensor goes, by its name: an index into the untrained tensors, or else tensors.
    std::map<std::string, int> untrained;
    std::multimap<std::string, at::Tensor> weights;
    std::map<std::string, at::Tensor> optimizer;
    std::map<std::string, at::Tensor> of_task;
    // How many tensors have come, and what there is of the next.
    int done = 0;
    std::string bytes;
  } loading_;
};

}  // namespace gradsum
