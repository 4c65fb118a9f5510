#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "worker/model/batch_norm.h"
#include "worker/model/task_runner.h"
#include "worker/verify/draws.h"
#include "worker/verify/dropout_off.h"
#include "worker/verify/measurement.h"
#include "worker/verify/rounding.h"
#include "worker/verify/samples.h"

namespace gradsum {

// A whole-batch loss may need a full batch, as one that picks the hardest 100 pairs does. Where it
// fails on fewer samples, a loss of this name, which depends on all gathered values, replaces it.
inline constexpr char kStandInForBatchLoss[] = "(gathered values)";

struct ProbeOptions {
  // The probe sets the mode and the precision. One part counts as a whole batch.
  CallOptions call = {.is_part = false};
  Draws* draws = nullptr;
  // Adds the changes to the untrained tensors to each call's report.
  bool reads_state = false;
  // Leaves out the whole-batch loss.
  bool step_only = false;
  // For Probe::Gradients: the one loss to differentiate, and a factor for backward, which is taken
  // out of the gradients again.
  std::optional<std::string> only_loss;
  double loss_scale = 1;
};

// Tries a task's step out, so that only the choice of samples can change the result: BatchNorm is
// fixed, dropout is off, and every call starts from the same state and seed. Training samples run
// in training mode, and evaluation samples in eval mode. Only one may exist at a time.
class Probe {
 public:
  Probe(TaskRunner& runner, Workload::Mode training_mode);
  ~Probe();

  // Runs the step on `samples`, to choose the arithmetic of later calls and its tolerance. Half
  // precision would round away small differences, so the job's precision is used only if the step
  // needs it, or if Calibrate is never called.
  Measurement Calibrate(const SampleRequest& samples, bool with_gradients = true);
  const Tolerance& tolerance() const { return tolerance_; }

  // `backward` gets each call's result.
  Measurement Terms(const Parts& parts, const ProbeOptions& options = {},
                    const std::function<void(const StepResult&)>& backward = nullptr);
  // With the gradients of TaskRunner::replica().trained(), on the host. Evaluation has none.
  Measurement Gradients(const Parts& parts, ProbeOptions options = {});

  // The shape of one sample in the input of the step's first convolution, linear layer or
  // embedding. Empty if it has none.
  std::vector<int64_t> InputShape(const SampleRequest& samples);
  // Finds out which of the places in `seen`, where a step on `samples` called mean losses, do so
  // once for each sample, and tells the runner. Returns whether it found a new such place. Throws.
  bool LearnMeanSites(const SampleRequest& samples, const std::map<std::string, int>& seen);

  TaskRunner& runner() { return runner_; }

 private:
  // One run over the parts. Each runs the whole-batch loss, as a device would.
  struct Run {
    const ProbeOptions& options;
    const std::function<void(const StepResult&)>& backward;
    // What the readable parts have gathered in an earlier run, if there are several.
    std::vector<Gathered> gathered;
    bool uses_stand_in = false;
    bool batch_loss_failed = false;
  };

  Measurement RunParts(const Parts& parts, Run& run);
  void AddCall(SampleRequest part, Run& run, Measurement& measured);
  // Calls the run's `backward`, and returns this call's part of the loss's terms.
  v1::Report RunBatchLoss(const StepResult& output, size_t call, int64_t samples, Run& run);

  TaskRunner& runner_;
  const Workload::Mode training_mode_;
  v1::Precision precision_;
  Tolerance tolerance_;
  FixedBatchNorm fixed_batch_norm_;
  DropoutOff dropout_off_;
  FullPrecision full_precision_;
};

}  // namespace gradsum
