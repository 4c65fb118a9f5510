#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <absl/status/status.h>

#include "gradsum/v1/job.pb.h"
#include "gradsum/v1/step.pb.h"
#include "worker/task/workload.h"

namespace gradsum {

// One call of the task's step in training.
struct Pass {
  v1::Range range;
  SampleRequest request;
  AnyBatch batch;
  std::optional<CountsByName> counts;
};

// Loads a device's training shares, the next one ahead of its time.
class PassLoader {
 public:
  // `job` and `workload` must outlive it.
  PassLoader(const v1::Job& job, Workload& workload, int64_t train_size)
      : job_(job), workload_(workload), train_size_(train_size) {}

  // Throws, also if it was LoadAhead that failed on these samples.
  std::vector<Pass> Take(const v1::Range& share, int64_t pass_size);

  // Names the share that Take is likely to get next, and has any loaders start on it.
  void Announce(const v1::Range& share, int64_t pass_size);

  // Makes the announced share's batches now. Call it when this thread would only wait.
  void LoadAhead();

 private:
  struct Share {
    std::vector<Pass> passes;
    // Nothing until they are loaded.
    std::optional<absl::Status> outcome;
  };

  const v1::Job& job_;
  Workload& workload_;
  const int64_t train_size_;
  Share announced_;
};

}  // namespace gradsum
