#include <algorithm>
#include <cmath>
#include <utility>

#include <absl/functional/bind_front.h>
#include <absl/strings/str_cat.h>

#include "common/base/fault_point.h"
#include "common/base/input_error.h"
#include "common/step/shares.h"
#include "common/step/tally.h"
#include "common/tensor/guard.h"
#include "worker/step/batch_norm.h"
#include "worker/step/passes.h"
#include "worker/step/terms.h"
#include "worker/step/trainer.h"
#include "worker/verify/scalar_check.h"

namespace gradsum {

v1::Report Trainer::Train(const v1::DeviceWork& work, Exchanger& exchanger) {
  flat_->ExpectGradient();
  const v1::Assignment& assignment = work.assignment();
  const v1::DeviceShare& share = assignment.devices(0);
  const double lr_factor = LrFactor(assignment);
  std::vector<Pass> passes;
  {
    const Timeline::Scope span = Span("load samples");
    passes = loader_.Take(share.range(), share.pass_size());
    data_seconds_ += span.seconds();
  }
  if ((passes.size() > 1 || (!passes.empty() && !work.alone())) &&
      !std::exchange(scalars_checked_, true)) {
    warnings_.Add(CheckScalarLosses(*workload_, job_, device_, share.pass_size()));
    UndoBuffers();
  }
  loader_.Announce(share.next(), share.next_pass_size());
  if (passes.empty()) {
    flat_->Backward(nullptr, BucketSender(lr_factor));
    return {};
  }

  workload_->SetMode(Workload::Mode::kTrain);
  watch_.BeginStep(/*with_frozen=*/!kept_.watches_frozen());
  v1::Report report = TrainOn(std::move(passes), work, exchanger, lr_factor);
  SendRowGradients(assignment.loss_scale());
  report.set_lr_factor(lr_factor);
  kept_.CheckSize(report);
  kept_.EndStep();
  warnings_.ChangesParameters(watch_.EndStep());
  warnings_.Add(workload_->Warnings());
  warnings_.AddTo(report);
  return report;
}

// The counts must be known before the first backward, because a gradient that mixes
// terms can't be re-weighted afterwards.
v1::Report Trainer::TrainOn(std::vector<Pass> passes, const v1::DeviceWork& work,
                            Exchanger& exchanger, double lr_factor) {
  std::optional<WholeBatchNorm> batch_norm;
  if (job_.group_size() == 0 && passes.size() > 1) {
    // Only a call shows whether the model has BatchNorm, whose statistics no one pass would know.
    batch_norm.emplace(*workload_, replica_, [this](const auto& /*label*/, auto& /*values*/) {
      redo_ = v1::Redo::CAUSE_NEEDS_ONE_PASS;
      return false;
    });
  } else if (job_.group_size() == 0 && !work.alone()) {
    batch_norm.emplace(*workload_, replica_, absl::bind_front(&Exchanger::Sum, &exchanger));
  }
  const auto send_counts = [&] {
    CountsByName counts;
    for (const Pass& pass : passes) {
      for (const auto& [name, count] : pass.counts.value_or(CountsByName())) counts[name] += count;
    }
    exchanger.SendCounts(counts);
  };
  const bool announced =
      std::ranges::all_of(passes, [](const Pass& p) { return p.counts.has_value(); });
  if (announced) {
    send_counts();
  } else if (!exchanger.assumes_counts()) {
    for (size_t i = 1; i < passes.size() && !redo_; ++i) CountAhead(passes[i]);
  }

  const double loss_scale = work.assignment().loss_scale();
  v1::Report total;
  for (Pass& pass : passes) {
    kept_.Restore();
    v1::Report report;
    OnSamples(pass.request, [&] {
      FaultPoint("forward");
      const StepResult result = Forward(pass);
      ThrowIfInVain(exchanger);
      if (&pass == &passes.front()) {
        // A pass that only counted may have called backward too.
        flat_->ClearGradients();
        tables_->ClearGradients();
        if (!announced && !exchanger.assumes_counts()) {
          pass.counts = ReadCounts(result);
          send_counts();
        }
      }
      at::Tensor loss = ShareOfLoss(result, exchanger.AwaitCounts());
      ThrowIfInVain(exchanger);
      if (loss.defined() && loss_scale != 1) loss = loss.to(at::kFloat).mul(loss_scale);
      if (batch_norm) loss = batch_norm->Join(loss);
      const auto backward = [&] {
        const Timeline::Scope span = Span("backward");
        if (loss.defined()) workload_->Backward(loss);
      };
      if (&pass != &passes.back()) {
        backward();
      } else if (!flat_->Backward(backward, BucketSender(lr_factor), loss_scale)) {
        redo_ = v1::Redo::CAUSE_UNSPECIFIED;
      }
      report = &pass == &passes.back() && !device_.is_cpu() ? LoadAheadAndRead(result)
                                                            : ReadReport(result);
      if (announced || !exchanger.assumes_counts()) {
        CheckCounts(pass.counts.value_or(CountsByName()), report,
                    announced ? "the task's counts method" : "an earlier call on the same samples");
      }
    });
    report.set_samples(SizeOf(pass.range));
    ReportBuffers(report);
    warnings_.ChangesLocalBuffers(workload_->StageLocalBuffers(work.assignment().attempt()));
    ThrowIfError(AddReport(total, report));
  }
  if (batch_norm) {
    total.set_exchanges(batch_norm->exchanges());
    if (workload_->CompilesBatchNorm()) warnings_.CompilesBatchNorm();
    if (eval_size_ > 0 && !batch_norm->untracked().empty()) {
      warnings_.EvaluatesUntrackedBatchNorm(batch_norm->untracked());
    }
  }
  return total;
}

// Reading the report waits for the GPU, so until then this thread is free.
v1::Report Trainer::LoadAheadAndRead(const StepResult& result) {
  double loading = 0;
  {
    const Timeline::Scope span = Span("load samples");
    loader_.LoadAhead();
    loading = span.seconds();
  }
  const Timeline::Scope span = Span("finish on the GPU");
  v1::Report report = ReadReport(result);
  // If the GPU had nothing left to do, it has been waiting for the loading.
  constexpr double kIdleReadSeconds = 1e-3;
  if (span.seconds() < kIdleReadSeconds) data_seconds_ += loading;
  return report;
}

// The task may call backward or zero_grad itself, which must not touch the loss's gradient.
StepResult Trainer::Forward(Pass& pass) {
  const Timeline::Scope span = Span("forward");
  std::vector<at::Tensor> earlier(replica_.parameters().size() + replica_.tables().size());
  const auto swap_gradients = [&] {
    auto next = earlier.begin();
    for (const at::Tensor& own : replica_.parameters()) std::swap(*next++, own.mutable_grad());
    for (const auto& table : replica_.tables()) std::swap(*next++, table.tensor.mutable_grad());
  };
  swap_gradients();
  StepResult result = RunForward(*workload_, job_, device_, Split::kTrain, pass.range,
                                 std::exchange(pass.batch, nullptr));
  swap_gradients();
  return result;
}

void Trainer::ThrowIfInVain(const Exchanger& exchanger) {
  if (!redo_ && exchanger.dropped()) redo_ = v1::Redo::CAUSE_UNSPECIFIED;
  if (redo_) ThrowIfError(absl::AbortedError("the attempt is to be redone"));
}

// With gradients on, because forward may differentiate, as for a gradient penalty.
void Trainer::CountAhead(Pass& pass) {
  const Timeline::Scope span = Span("forward, for counts");
  OnSamples(pass.request, [&] {
    pass.counts = ReadCounts(RunForward(*workload_, job_, device_, Split::kTrain, pass.range,
                                        pass.batch, /*preserve=*/true));
  });
  UndoBuffers();
}

double Trainer::LrFactor(const v1::Assignment& assignment) const {
  const double factor = workload_->LrFactor(assignment.step());
  if (!std::isfinite(factor) || factor < 0) {
    throw InputError(absl::StrCat("the task's factor on the learning rate after ",
                                  assignment.step(), " steps is ", factor));
  }
  return assignment.lr_factor() * factor;
}

}  // namespace gradsum
