#include "worker/verify/probe.h"

#include <optional>

#include <c10/core/GradMode.h>

#include "common/step/tally.h"
#include "common/tensor/guard.h"
#include "worker/step/passes.h"
#include "worker/step/terms.h"

namespace gradsum {

Probe::Probe(Workload& workload, const v1::Job& job, c10::Device device)
    : workload_(workload), device_(device), job_precision_(job.precision()) {
  std::set<const c10::TensorImpl*> seen;
  for (const Workload::Entry& entry : workload.State()) {
    const at::Tensor& tensor = entry.tensor;
    if (!seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
    if (entry.is_buffer) {
      buffers_.emplace_back(tensor, tensor.detach().clone());
    } else if (tensor.requires_grad()) {
      parameter_names_.push_back(entry.name);
      parameters_.push_back(tensor);
    }
  }
  // Fixed statistics need no second sample either.
  workload_.ShareBatchNorm(true);
}

Probe::~Probe() {
  Guard([&] { workload_.ShareBatchNorm(false); }).IgnoreError();
}

Measurement Probe::Calibrate(const SampleRequest& samples) {
  Measurement measured;
  for (const v1::Precision precision : {v1::PRECISION_UNSPECIFIED, job_precision_}) {
    settings_.set_precision(precision);
    tolerance_ = WatchPrecision([&] { measured = Losses({samples}); });
    if (measured.status.ok() || precision == job_precision_) break;
  }
  return measured;
}

Measurement Probe::Losses(const Parts& parts, uint64_t seed) {
  return Run(parts, seed, [](StepResult&) {});
}

Measurement Probe::Gradients(const Parts& parts, const NameSet& left_out, uint64_t seed) {
  // A pass of its own for the counts, as each call's graph must go before the buffers are restored.
  std::optional<CountsByName> batch_counts;
  if (parts.size() > 1) {
    Measurement forward = Losses(parts, seed);
    if (!forward.status.ok()) return forward;
    CountsByName& counts = batch_counts.emplace();
    for (const v1::Term& term : forward.sum.losses()) counts[term.name()] = term.count();
  }
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
  Measurement measured = Run(parts, seed, [&](StepResult& result) {
    for (const std::string& name : left_out) result.losses.erase(name);
    const at::Tensor loss = ShareOfLoss(result, batch_counts ? *batch_counts : ReadCounts(result));
    if (loss.defined()) workload_.Backward(loss);
  });
  for (const at::Tensor& parameter : parameters_) {
    const at::Tensor gradient = std::exchange(parameter.mutable_grad(), {});
    measured.gradients.push_back(gradient.defined() ? gradient.detach() : gradient);
  }
  return measured;
}

absl::Status Probe::CheckAnnouncedCounts(const Parts& parts, const Measurement& measured) {
  return Guard([&] {
    for (size_t i = 0; i < measured.calls.size(); ++i) {
      const std::optional<CountsByName> announced = workload_.Counts(workload_.Take(parts[i]));
      if (!announced) return;
      CheckCounts(*announced, measured.calls[i]);
    }
  });
}

Measurement Probe::Run(const Parts& parts, uint64_t seed, const AfterStep& after_step) {
  settings_.set_seed(seed);
  Measurement measured;
  for (const SampleRequest& part : parts) {
    v1::Report report;
    const auto call = [&] {
      const AnyBatch batch = workload_.Take(part);
      StepResult result = RunForward(workload_, settings_, device_, Split::kTrain, v1::Range(),
                                     batch, /*preserve=*/true);
      report = ReadReport(result);
      measured.scalar_losses.merge(result.scalar_losses);
      after_step(result);
    };
    measured.status = Guard([&] { OnSamples(part, call); });
    RestoreBuffers();
    if (!measured.status.ok()) {
      measured.failed_size = SizeOf(part);
      break;
    }
    report.set_samples(SizeOf(part));
    measured.status = AddReport(measured.sum, report);
    if (!measured.status.ok()) break;
    measured.calls.push_back(std::move(report));
  }
  return measured;
}

void Probe::RestoreBuffers() {
  workload_.SettleBuffers();
  const c10::NoGradGuard no_grad;
  for (const auto& [buffer, first_value] : buffers_) {
    // Some, such as expanded ones, can't be written to.
    if (!buffer.equal(first_value)) buffer.copy_(first_value);
  }
}

}  // namespace gradsum
