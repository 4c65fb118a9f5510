#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/status.h>

#include "gradsum/v1/job.pb.h"
#include "worker/step/batch_norm.h"
#include "worker/task/workload.h"
#include "worker/verify/dropout_off.h"
#include "worker/verify/measurement.h"
#include "worker/verify/rounding.h"
#include "worker/verify/samples.h"

namespace gradsum {

// Calls a task's step so that only the choice of samples can change the result: BatchNorm is fixed,
// dropout is off, and every call starts from the same buffers and seed.
class Probe {
 public:
  Probe(Workload& workload, const v1::Job& job, c10::Device device);
  ~Probe();

  // Runs the step on `samples`, to choose the arithmetic of later calls and its tolerance. Half
  // precision would round away small differences, so the job's is used only if the step needs it.
  Measurement Calibrate(const SampleRequest& samples);
  const Tolerance& tolerance() const { return tolerance_; }

  Measurement Losses(const Parts& parts, uint64_t seed = 0);
  // The terms in `left_out` add nothing to the gradients.
  Measurement Gradients(const Parts& parts, const NameSet& left_out, uint64_t seed = 0);

  // Fails if Task::Counts disagrees with the step on one of the measured parts.
  absl::Status CheckAnnouncedCounts(const Parts& parts, const Measurement& measured);

  // In the order of Measurement::gradients.
  const std::vector<std::string>& parameter_names() const { return parameter_names_; }
  const std::vector<at::Tensor>& parameters() const { return parameters_; }

 private:
  using AfterStep = std::function<void(StepResult&)>;

  Measurement Run(const Parts& parts, uint64_t seed, const AfterStep& after_step);
  void RestoreBuffers();

  Workload& workload_;
  const c10::Device device_;
  const v1::Precision job_precision_;
  // Holds the precision and the seed of the next call.
  v1::Job settings_;
  Tolerance tolerance_;
  FixedBatchNorm fixed_batch_norm_;
  DropoutOff dropout_off_;
  std::vector<std::string> parameter_names_;
  std::vector<at::Tensor> parameters_;
  // Each with a copy of its first value.
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers_;
};

}  // namespace gradsum
