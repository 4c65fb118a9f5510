#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <absl/status/status.h>

#include "gradsum/v1/step.pb.h"
#include "worker/model/task_runner.h"

namespace gradsum {

// One call of the task's step in training.
struct Pass {
  v1::Range range;
  SampleRequest request;
  // If none of its samples can be read, others stand in for them, and count as 0.
  LoadedBatch batch;
  // From the task's counts method.
  std::optional<CountsByName> announced;
  // From an earlier call of the step.
  std::optional<CountsByName> counted;
};

// Loads a device's training shares, the next one ahead of its time.
class PassLoader {
 public:
  explicit PassLoader(TaskRunner& runner) : runner_(runner) {}

  // Throws, also if it was LoadAhead that failed on these samples.
  std::vector<Pass> Take(const v1::Range& share, int64_t pass_size);

  // Makes the batch of `pass`, or makes it again.
  void Load(Pass& pass);

  // Names the share that Take is likely to get next, and has any loaders start on it.
  void Announce(const v1::Range& share, int64_t pass_size);

  // Makes the announced share's batches now. Call it when this thread would only wait.
  void LoadAhead() {
    if (loads_ahead_) LoadAnnounced();
  }
  // If a batch may depend on the task's state, then from now on batches are made only when they are
  // taken. That includes any made already.
  void NoteTaskChanged() {
    if (!reads_task_) return;
    loads_ahead_ = false;
    announced_.outcome.reset();
  }

 private:
  struct Share {
    std::vector<Pass> passes;
    // Nothing until they are loaded.
    std::optional<absl::Status> outcome;
  };

  void Prepare(const v1::Range& share, int64_t pass_size);
  void LoadAnnounced();
  LoadedBatch LoadStandIn();

  TaskRunner& runner_;
  Share announced_;
  const bool reads_task_ = runner_.workload().data().ReadsTask();
  bool loads_ahead_ = true;
};

}  // namespace gradsum
