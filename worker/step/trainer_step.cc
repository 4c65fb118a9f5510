#include <algorithm>
#include <cmath>
#include <utility>

#include <absl/strings/str_cat.h>

#include "common/base/fault_point.h"
#include "common/base/input_error.h"
#include "common/step/shares.h"
#include "common/step/tally.h"
#include "common/tensor/guard.h"
#include "worker/step/batch_norm.h"
#include "worker/step/mean_losses.h"
#include "worker/step/passes.h"
#include "worker/step/terms.h"
#include "worker/step/trainer.h"

namespace gradsum {
namespace {

CountsByName SumOfCounts(const std::vector<Pass>& passes,
                         std::optional<CountsByName> Pass::* counts) {
  CountsByName sum;
  for (const Pass& pass : passes) {
    for (const auto& [name, count] : (pass.*counts).value_or(CountsByName())) sum[name] += count;
  }
  return sum;
}

void CheckDivisorsAreKnown(const StepResult& result, const CountsByName& counts) {
  for (const auto& [name, term] : result.losses) {
    for (size_t i = 0; i < term.slopes.size(); ++i) {
      if (!term.slopes[i].defined() || counts.contains(result.means[i].key)) continue;
      throw InputError("the loss \"" + name +
                       "\" has a divisor that is known only after forward, " +
                       "so the task's counts method can't give it; remove that method");
    }
  }
}

}  // namespace

PendingReport Trainer::Train(const v1::DeviceWork& work, Exchanger& exchanger) {
  flat_->ExpectGradient();
  const v1::DeviceShare& share = work.assignment().devices(0);
  Attempt attempt = {
      .work = work, .exchanger = exchanger, .lr_factor = LrFactor(work.assignment())};
  const std::vector<v1::Range> ranges = PassesOver(share.range(), share.pass_size());
  attempt.splits = ranges.size() > 1 || !work.alone();
  if (!ranges.empty()) {
    study_.CatchUp();
    check_.Before({.steps = work.assignment().step(),
                   .first_pass = ranges[0],
                   .splits = attempt.splits,
                   .fills_memory = share.pass_size() > 0,
                   .is_last = share.next().end() == 0});
  }
  {
    const Timeline::Scope span = Span("load samples");
    attempt.passes = loader_.Take(share.range(), share.pass_size());
    data_seconds_ += span.seconds();
  }
  loader_.Announce(share.next(), share.next_pass_size());
  if (attempt.passes.empty()) {
    flat_->Backward(nullptr, BucketSender(attempt.lr_factor));
    return [] { return v1::Report(); };
  }
  return [this, pending = TrainOn(attempt), lr_factor = attempt.lr_factor,
          loss_scale = work.assignment().loss_scale()] {
    v1::Report report = pending();
    SendRowGradients(loss_scale);
    report.set_lr_factor(lr_factor);
    runner_.state().CheckSize(report);
    return report;
  };
}

// The counts must be known before the first backward, because a gradient that mixes
// terms can't be re-weighted afterwards.
PendingReport Trainer::TrainOn(Attempt& attempt) {
  std::vector<Pass>& passes = attempt.passes;
  Exchanger& exchanger = attempt.exchanger;
  std::optional<WholeBatchNorm> batch_norm;
  if (runner_.job().group_size() == 0 && (attempt.splits || passes[0].batch.samples == 0)) {
    batch_norm.emplace(*workload_, runner_.replica(), [&](const auto& label, auto& values) {
      // Only a call shows whether the model has BatchNorm, whose statistics no one pass would know.
      if (passes.size() > 1) redo_ = v1::Redo::CAUSE_NEEDS_ONE_PASS;
      return passes.size() == 1 && (attempt.work.alone() || exchanger.Sum(label, values));
    });
    attempt.batch_norm = &*batch_norm;
  }
  const bool announced =
      !study_.needs_divisors() &&
      std::ranges::all_of(passes, [](const Pass& pass) { return pass.announced.has_value(); });
  if (announced) exchanger.SendCounts(SumOfCounts(passes, &Pass::announced));
  attempt.counts_sent = announced || exchanger.assumes_counts();
  if (!attempt.counts_sent) CountLaterPasses(attempt, {});

  v1::Report total;
  PendingReport last_pass;
  for (Pass& pass : passes) {
    if (last_pass) ThrowIfError(AddReport(total, last_pass()));
    runner_.OnSamples(pass.request,
                      [&] { last_pass = EndPass(attempt, pass, RunPass(attempt, pass)); });
  }
  const int exchanges = batch_norm ? batch_norm->exchanges() : 0;
  const bool uncompiled = batch_norm && workload_->CompilesBatchNorm();
  return [total = std::move(total), last_pass = std::move(last_pass), exchanges,
          uncompiled]() mutable {
    ThrowIfError(AddReport(total, last_pass()));
    total.set_exchanges(exchanges);
    total.set_ran_uncompiled(uncompiled);
    return std::move(total);
  };
}

StepResult Trainer::RunPass(Attempt& attempt, Pass& pass) {
  Exchanger& exchanger = attempt.exchanger;
  CallOptions options = runner_.OptionsFor(Split::kTrain, pass.range);
  options.is_part = attempt.splits;
  if (&pass != &attempt.passes.front() || exchanger.assumes_counts()) {
    options.empty_means = MeanLosses::EmptyKeys(exchanger.AwaitCounts());
  }
  if (attempt.batch_norm != nullptr) attempt.batch_norm->SetStandingIn(pass.batch.samples == 0);
  FaultPoint("forward");
  while (true) {
    std::optional<Timeline::Scope> forward(std::in_place, timeline_, lane_, "forward");
    bool repeats = false;
    StepResult result = runner_.Call(pass.batch, options, [&](const StepResult& output) {
      forward.reset();
      pass.batch.data.reset();
      ThrowIfInVain(exchanger);
      if (!std::exchange(attempt.counts_sent, true)) {
        pass.counted = ReadCounts(output);
        exchanger.SendCounts(SumOfCounts(attempt.passes, &Pass::counted));
      }
      const size_t known = options.empty_means.size();
      options.empty_means.merge(MeanLosses::EmptyKeys(exchanger.AwaitCounts()));
      ThrowIfInVain(exchanger);
      repeats = options.empty_means.size() > known;
      if (!repeats) Backward(attempt, pass, output);
    });
    if (!repeats) return result;
    // A mean of nothing in the whole batch is NaN on one device, which the step may test for. All
    // devices have the same counts, so all run the step and count again.
    loader_.Load(pass);
    CountLaterPasses(attempt, options.empty_means);
    attempt.counts_sent = false;
  }
}

void Trainer::CountLaterPasses(Attempt& attempt, const std::set<std::string>& empty_means) {
  for (size_t i = 1; i < attempt.passes.size() && !redo_; ++i) {
    Pass& pass = attempt.passes[i];
    const Timeline::Scope span = Span("forward, for counts");
    CallOptions options = runner_.OptionsFor(Split::kTrain, pass.range);
    options.preserve = true;
    options.empty_means = empty_means;
    runner_.OnSamples(pass.request,
                      [&] { pass.counted = ReadCounts(runner_.Call(pass.batch, options)); });
  }
}

void Trainer::Backward(Attempt& attempt, const Pass& pass, const StepResult& result) {
  const CountsByName& counts = attempt.exchanger.AwaitCounts();
  if (pass.announced && !study_.needs_divisors() && !attempt.exchanger.assumes_counts()) {
    CheckDivisorsAreKnown(result, counts);
  }
  const double loss_scale = attempt.work.assignment().loss_scale();
  at::Tensor loss = ShareOfLoss(result, counts);
  if (loss.defined() && loss_scale != 1) loss = loss.to(at::kFloat).mul(loss_scale);
  if (attempt.batch_norm != nullptr) {
    loss = attempt.batch_norm->Join(loss);
    if (attempt.batch_norm->exchanges() > 0) flat_->ExpectExchanges();
  }
  const auto backward = [&] {
    const Timeline::Scope span = Span("backward");
    if (loss.defined()) workload_->Backward(loss);
  };
  if (&pass != &attempt.passes.back()) {
    backward();
  } else if (!flat_->Backward(backward, BucketSender(attempt.lr_factor), loss_scale)) {
    redo_ = v1::Redo::CAUSE_UNSPECIFIED;
  }
}

// What the call did that is new to this device is looked into before the step is tried again.
PendingReport Trainer::EndPass(const Attempt& attempt, const Pass& pass, const StepResult& result) {
  unfrozen_ = runner_.state().unfrozen();
  if (!unfrozen_.empty()) redo_ = v1::Redo::CAUSE_UNFROZEN;
  const uint64_t seed = runner_.OptionsFor(Split::kTrain, pass.range).seed;
  if (!redo_ && !study_.Recognizes(pass.request, seed, result)) redo_ = v1::Redo::CAUSE_UNSPECIFIED;
  ThrowIfInVain(attempt.exchanger);

  v1::Report report;
  report.set_samples(SizeOf(pass.range));
  study_.AddAttributeChanges(result.attributes, attempt.splits, report);
  if (runner_.job().group_size() == 0 && !pass.batch.outline.empty()) {
    report.mutable_outline()->set_sample(pass.request.indices[0]);
    report.mutable_outline()->mutable_fields()->insert(pass.batch.outline.begin(),
                                                       pass.batch.outline.end());
  }
  return [this,
          call = Measurement::Call{.report = std::move(report), .graphs = ScalarLossGraphs(result)},
          terms = StartReport(result), divisors = StartReading(result.other_divisors), pass,
          splits = attempt.splits]() mutable {
    v1::Report& report = call.report;
    runner_.OnSamples(pass.request, [&] {
      // State first: the host's part of that work then overlaps the GPU's.
      runner_.state().AddTensorChanges(report, pass.batch.samples > 0 ? report.samples() : 0);
      report.MergeFrom(terms());
      if (pass.announced) CheckCounts(*pass.announced, report);
      if (pass.counted) CheckCounts(*pass.counted, report, "an earlier call on the same samples");
    });
    call.other_divisors = divisors();
    if (splits && !check_.Recognizes(pass.request, call)) redo_ = v1::Redo::CAUSE_UNSPECIFIED;
    return std::move(report);
  };
}

void Trainer::ThrowIfInVain(const Exchanger& exchanger) {
  if (!redo_ && exchanger.dropped()) redo_ = v1::Redo::CAUSE_UNSPECIFIED;
  if (redo_) ThrowIfError(absl::AbortedError("the attempt is to be redone"));
}

double Trainer::LrFactor(const v1::Assignment& assignment) const {
  const double factor = workload_->LrFactor(assignment.step());
  if (!std::isfinite(factor) || factor < 0) {
    throw InputError(absl::StrCat("the task's factor on the learning rate after ",
                                  assignment.step(), " steps is ", factor));
  }
  if (factor != workload_->LrFactor(assignment.step())) {
    throw InputError(
        "the task's lr_factor gives two values for one step, as it would if it stepped a "
        "scheduler. "
        "Compute the factor from its argument alone");
  }
  return assignment.lr_factor() * factor;
}

}  // namespace gradsum
