#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/status.h>

#include "worker/step/batch_norm.h"
#include "worker/task/workload.h"
#include "worker/verify/measurement.h"
#include "worker/verify/samples.h"

namespace gradsum {

// Calls a task's step so that only the choice of samples can change the result: BatchNorm is fixed,
// and every call starts from the same buffers and seed.
class Probe {
 public:
  explicit Probe(Workload& workload);
  ~Probe();

  Measurement Losses(const Parts& parts, uint64_t seed = 0);
  // The terms in `left_out` add nothing to the gradients.
  Measurement Gradients(const Parts& parts, const NameSet& left_out, uint64_t seed = 0);

  // Fails if Task::Counts disagrees with the step on one of the measured parts.
  absl::Status CheckAnnouncedCounts(const Parts& parts, const Measurement& measured);

  // In the order of Measurement::gradients.
  const std::vector<std::string>& parameter_names() const { return parameter_names_; }

 private:
  using AfterStep = std::function<void(StepResult&)>;

  Measurement Run(const Parts& parts, uint64_t seed, const AfterStep& after_step);
  void RestoreBuffers();

  Workload& workload_;
  FixedBatchNorm fixed_batch_norm_;
  std::vector<std::string> parameter_names_;
  std::vector<at::Tensor> parameters_;
  // Each with a copy of its first value.
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers_;
};

}  // namespace gradsum
