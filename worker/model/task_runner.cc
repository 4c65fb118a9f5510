#include "worker/model/task_runner.h"

#include <utility>

#include <ATen/autocast_mode.h>
#include <ATen/core/grad_mode.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>

#include "common/base/input_error.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/config/consistency.h"
#include "common/protocol/plan.h"
#include "common/tensor/guard.h"
#include "worker/model/gathered.h"
#include "worker/model/mean_losses.h"
#include "worker/task/generators.h"

namespace gradsum {
namespace {

std::string NameSamples(const SampleRequest& request) {
  constexpr size_t kMostNamed = 32;
  const size_t size = request.indices.size();
  return absl::StrCat(request.split == Split::kEval ? "evaluation " : "",
                      size == 1 ? "sample " : "samples ",
                      absl::StrJoin(absl::MakeSpan(request.indices).subspan(0, kMostNamed), ", "),
                      size > kMostNamed ? absl::StrCat(" and ", size - kMostNamed, " more") : "");
}

std::optional<int64_t> IfKnown(int64_t count) {
  return count > 0 ? std::optional(count) : std::nullopt;
}

class Autocast {
 public:
  Autocast(c10::DeviceType device, v1::Precision precision) : device_(device) {
    at::autocast::set_autocast_dtype(device,
                                     precision == v1::PRECISION_BF16 ? at::kBFloat16 : at::kHalf);
    at::autocast::set_autocast_enabled(device, true);
    at::autocast::increment_nesting();
  }
  ~Autocast() {
    at::autocast::decrement_nesting();
    at::autocast::set_autocast_enabled(device_, false);
    // Cached casts would outlive the weights that they were made from.
    at::autocast::clear_cache();
  }

 private:
  c10::DeviceType device_;
};

// Whether a plain loop would count leftover gradients depends on where it calls zero_grad.
void CheckNoGradientsLeft(const Replica& replica, const std::vector<at::Tensor>& parameters) {
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    if (!gradient.defined() ||
        !(gradient.is_sparse() ? gradient._values() : gradient).any().item<bool>()) {
      continue;
    }
    throw InputError("the step calls backward itself, and leaves a gradient in \"" +
                     replica.NameOf(parameter) +
                     "\".\nFix: if that gradient is meant to count, return its loss too, and take "
                     "any gradient of the inputs with torch.autograd.grad(..., retain_graph=True). "
                     "If not, call model.zero_grad() after that backward");
  }
}

}  // namespace

TaskRunner::TaskRunner(const v1::Job& job, Workload& workload, c10::Device device)
    : job_(job),
      workload_(workload),
      device_(device),
      train_(MakeSampler(job_, workload.data(), Split::kTrain, [this] { state_.Rest(); })),
      update_traits_(ConfigureUpdate()),
      eval_(MakeSampler(job_, workload.data(), Split::kEval)),
      replica_(workload.State(), job),
      state_(workload, replica_, job.group_size() > 0 || HasLocalSteps(job)) {}

TaskUpdate::Traits TaskRunner::ConfigureUpdate() {
  if (const absl::StatusOr<Plan> plan = Plan::Create(job_, train_->Describe()); plan.ok()) {
    progress_.steps_per_epoch = IfKnown(plan->steps_per_epoch());
    progress_.total_steps = IfKnown(plan->total_steps());
  }
  workload_.SetProgress(progress_);
  workload_.Seed(DeriveSeed(job_.seed(), SeedUse::kHook, {}));
  return workload_.update().Configure();
}

void TaskRunner::SetProgress(const v1::TrainingProgress& progress) {
  progress_ = {.steps_done = progress.steps_done(),
               .epochs_done = progress.epochs_done(),
               .steps_per_epoch = IfKnown(progress.steps_per_epoch()),
               .total_steps = IfKnown(progress.total_steps()),
               .record = progress.record(),
               .is_leader = progress.is_leader(),
               .evaluation_is_next = progress.evaluation_is_next(),
               .training_is_done = progress.training_is_done()};
  workload_.SetProgress(progress_);
}

SampleRequest TaskRunner::WithProgress(SampleRequest request, const v1::Range& range) const {
  const bool train = request.split == Split::kTrain;
  request.progress = {train ? range.step() : progress_.steps_done,
                      train ? range.epoch() : progress_.epochs_done, progress_.steps_per_epoch,
                      progress_.total_steps};
  return request;
}

SampleRequest TaskRunner::RequestFor(Split split, const v1::Range& range) const {
  return WithProgress(sampler(split).RequestFor(range), range);
}

SampleRequest TaskRunner::TrialRequest(Split split, int64_t begin, int64_t end) const {
  return WithProgress(sampler(split).TrialRequest(begin, end), {});
}

SampleRequest TaskRunner::TrialRequestNear(const v1::Range& range) const {
  return WithProgress(train_->TrialRequestNear(range), range);
}

CallOptions TaskRunner::OptionsForBatchLoss(Split split, int64_t batch) const {
  CallOptions options = OptionsFor(split, {});
  options.seed = DeriveSeed(job_.seed(), SeedUse::kBatchLoss, {static_cast<int>(split), batch});
  return options;
}

CallOptions TaskRunner::OptionsFor(Split split, const v1::Range& range) const {
  // Passes must not share dropout masks, and a group draws the same masks on any device.
  return {.mode = split == Split::kTrain ? Workload::Mode::kTrain : Workload::Mode::kEval,
          .seed = DeriveSeed(job_.seed(), SeedUse::kPass,
                             {static_cast<int>(split), range.epoch(), range.begin()}),
          .precision = job_.precision()};
}

StepResult TaskRunner::Call(const LoadedBatch& batch, const CallOptions& options,
                            const std::function<void(const StepResult&)>& backward) {
  const WatchedTensor::Scope watching;
  StepResult result;
  const absl::Status status = Guard([&] {
    state_.Begin(options.mode, options.carry);
    const at::AutoGradMode grad_mode(options.with_gradients &&
                                     options.mode != Workload::Mode::kEval);
    std::optional<MeanLosses> means;
    if (options.is_part) means.emplace(workload_, mean_sites_.per_sample, options.empty_means);
    result = Forward(batch, options);
    if (means) means->AddTo(result);
    gathers_ |= !result.gathered.values.empty();
    if (batch.samples > 0) {
      CheckGathered(result.gathered);
    } else {
      // A stand-in for unreadable samples only keeps the device in step with the others.
      for (auto& [name, value] : result.gathered.values) value = {};
      result = {.gathered = {0, std::move(result.gathered.values)}};
    }
    if (backward) backward(result);
    result.attributes = state_.End();
  });
  // At once, since what the task changes between calls, as in collate, is not to be undone.
  if (!options.leaves_attributes || !status.ok()) state_.UndoAttributes();
  ThrowIfError(status);
  return result;
}

StepResult TaskRunner::Forward(const LoadedBatch& batch, const CallOptions& options) {
  return RunMethod(options, [&]() -> StepResult {
    if (!options.reference) return workload_.Step(batch, options.preserve);
    const at::Tensor loss = workload_.ReferenceLoss(batch);
    if (!loss.defined()) return {};
    return {.losses = {{"reference_loss", {Term::Form::kScalar, loss, batch.samples}}}};
  });
}

StepResult TaskRunner::CallBatchLoss(const Gathered& batch, const CallOptions& options) {
  const MeanLosses::Pause whole_batch;
  return RunMethod(options, [&] { return workload_.BatchLoss(batch); });
}

StepResult TaskRunner::RunMethod(const CallOptions& options,
                                 const std::function<StepResult()>& method) {
  // The task may call backward or zero_grad itself, which must not touch earlier passes' gradients.
  const std::vector<at::Tensor> parameters = replica_.trained();
  std::vector<at::Tensor> earlier(parameters.size());
  const auto swap_gradients = [&] {
    for (size_t i = 0; i < earlier.size(); ++i) std::swap(earlier[i], parameters[i].mutable_grad());
  };
  swap_gradients();
  const absl::Cleanup swap_back = swap_gradients;

  workload_.Seed(options.seed);
  if (options.torch_seed) SeedGenerators(*options.torch_seed, device_);
  std::optional<Autocast> autocast;
  if (options.precision != v1::PRECISION_FP32) {
    autocast.emplace(device_.type(), options.precision);
  }
  StepResult result = method();
  if (options.mode != Workload::Mode::kEval && !options.reference) {
    CheckNoGradientsLeft(replica_, parameters);
  }
  return result;
}

void TaskRunner::OnSamples(const SampleRequest& request, const std::function<void()>& body) {
  if (const absl::Status status = Guard(body); !status.ok()) {
    failed_ = request;
    ThrowIfError(WithContext(status, NameSamples(request)));
  }
}

}  // namespace gradsum
