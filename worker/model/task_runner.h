#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include <c10/core/Device.h>

#include "gradsum/v1/job.pb.h"
#include "worker/model/model_state.h"
#include "worker/model/replica.h"
#include "worker/model/sampler.h"
#include "worker/task/workload.h"

namespace gradsum {

struct CallOptions {
  Workload::Mode mode = Workload::Mode::kTrain;
  uint64_t seed = 0;
  // In place of `seed`, for LibTorch's generators alone.
  std::optional<uint64_t> torch_seed;
  v1::Precision precision = v1::PRECISION_FP32;
  // Evaluation never has gradients.
  bool with_gradients = true;
  // The task gets a copy of the batch, which can then be used again.
  bool preserve = false;
  // The samples are not the whole batch, so torch's mean losses are noted. See MeanLosses.
  bool is_part = true;
  std::set<std::string> empty_means;
  // Calls the task's reference loss in place of its step. The result has no loss if there is none.
  bool reference = false;
  // For experiments on state. A call can take over only from a call that `leaves_attributes`.
  std::optional<ModelState::Carry> carry;
  bool leaves_attributes = false;
};

// The places in a task that call one of torch's mean losses.
struct MeanSites {
  std::set<std::string> known;
  // The known places that call the loss once for each sample, in a loop.
  std::set<std::string> per_sample;
};

// Makes every call of a task's step on one device, in training, evaluation and checks. Throws.
class TaskRunner {
 public:
  // `workload` must outlive the runner.
  TaskRunner(const v1::Job& job, Workload& workload, c10::Device device);

  // The samples at these positions, and how the job runs the step on them.
  SampleRequest RequestFor(Split split, const v1::Range& range) const;
  CallOptions OptionsFor(Split split, const v1::Range& range) const;
  // For the whole-batch loss of the batch with this number, which has one seed on all devices.
  CallOptions OptionsForBatchLoss(Split split, int64_t batch) const;
  // As in Sampler.
  SampleRequest TrialRequest(Split split, int64_t begin, int64_t end) const;
  SampleRequest TrialRequestNear(const v1::Range& range) const;

  // Runs the step from the committed state, and then `backward`, whose changes count as the step's.
  // Gradients that the parameters hold already are left alone.
  StepResult Call(const LoadedBatch& batch, const CallOptions& options,
                  const std::function<void(const StepResult&)>& backward = nullptr);

  // Runs the task's whole-batch loss. Call it from the `backward` of a Call, or else between Begin
  // and End of the model's state.
  StepResult CallBatchLoss(const Gathered& batch, const CallOptions& options);
  // Whether the task is known to have a whole-batch loss, or its step was seen to gather values.
  bool gathers() const { return gathers_; }

  // Runs `body`, and adds to its errors which samples it was working on.
  void OnSamples(const SampleRequest& request, const std::function<void()>& body);
  void NoteFailedSamples(const SampleRequest& request) { failed_ = request; }
  // Returns and forgets the samples that NoteFailedSamples, or a failure in OnSamples, last noted.
  std::optional<SampleRequest> TakeFailedSamples() { return std::exchange(failed_, std::nullopt); }

  // What the task sees in gradsum.progress() from now on.
  void SetProgress(const v1::TrainingProgress& progress);

  const TaskUpdate::Traits& update_traits() const { return update_traits_; }
  const v1::Job& job() const { return job_; }
  c10::Device device() const { return device_; }
  Sampler& sampler(Split split) const { return split == Split::kTrain ? *train_ : *eval_; }
  int64_t evaluation_size() const { return eval_->Describe().size(); }
  // False if each call gets a whole batch, as with evaluation.batch_size.
  bool SplitsBatchesOf(Split split) const {
    return split == Split::kTrain || job_.evaluation().batch_size() == 0;
  }
  Workload& workload() { return workload_; }
  Replica& replica() { return replica_; }
  ModelState& state() { return state_; }
  MeanSites& mean_sites() { return mean_sites_; }

 private:
  TaskUpdate::Traits ConfigureUpdate();
  StepResult Forward(const LoadedBatch& batch, const CallOptions& options);
  // Runs one of the task's methods with the seed and the precision of `options`.
  StepResult RunMethod(const CallOptions& options, const std::function<StepResult()>& method);
  SampleRequest WithProgress(SampleRequest request, const v1::Range& range) const;

  const v1::Job job_;
  Workload& workload_;
  const c10::Device device_;
  const std::unique_ptr<Sampler> train_;
  TrainingProgress progress_;
  // Before the replica, since the task may freeze parameters as it makes its optimizers.
  const TaskUpdate::Traits update_traits_;
  // After the update, which tells the task the job's length.
  const std::unique_ptr<Sampler> eval_;
  Replica replica_;
  ModelState state_;
  MeanSites mean_sites_;
  bool gathers_ = workload_.HasBatchLoss();
  std::optional<SampleRequest> failed_;
};

}  // namespace gradsum
