#include "worker/trainer/training_step.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <absl/strings/str_cat.h>

#include "common/base/fault_point.h"
#include "common/base/input_error.h"
#include "common/protocol/shares.h"
#include "common/protocol/tally.h"
#include "common/tensor/guard.h"
#include "worker/model/mean_losses.h"
#include "worker/model/passes.h"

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

double LrFactor(Workload& workload, const v1::Assignment& assignment) {
  const double factor = workload.LrFactor(assignment.step());
  if (!std::isfinite(factor) || factor < 0) {
    throw InputError(absl::StrCat("the task's factor on the learning rate after ",
                                  assignment.step(), " steps is ", factor));
  }
  if (factor != workload.LrFactor(assignment.step())) {
    throw InputError(
        "the task's lr_factor gives two values for one step, as it would if it stepped a "
        "scheduler. Compute the factor from its argument alone");
  }
  return assignment.lr_factor() * factor;
}

}  // namespace

TrainingStep::TrainingStep(Parts parts, const v1::DeviceWork& work, Exchanger& exchanger,
                           v1::Redo& redo)
    : parts_(std::move(parts)), work_(work), exchanger_(exchanger), redo_(redo) {}

PendingReport TrainingStep::Run() {
  const v1::DeviceShare& share = work_.assignment().devices(0);
  const std::vector<v1::Range> ranges = PassesOver(share.range(), share.pass_size());
  lr_factor_ = LrFactor(runner_.workload(), work_.assignment());
  splits_ = ranges.size() > 1 || !work_.alone();

  // Check, when that is due, that splitting the batch keeps the result.
  if (!ranges.empty()) {
    parts_.study.CatchUp();
    parts_.check.Before({.steps = work_.assignment().step(),
                         .first_pass = ranges[0],
                         .splits = splits_,
                         .fills_memory = share.pass_size() > 0,
                         .is_last = share.next().end() == 0});
  }

  // Load the samples. A device that has none only adds zeros to its worker's sum.
  if (!LoadPasses()) return nullptr;
  parts_.loader.Announce(share.next(), share.next_pass_size());
  if (passes_.empty()) {
    parts_.reducer.Backward(nullptr, parts_.bucket_sender(lr_factor_));
    return [] { return v1::Report(); };
  }

  // Have BatchNorm use the whole batch's statistics.
  std::optional<WholeBatchNorm> batch_norm;
  if (runner_.job().group_size() == 0 && (splits_ || passes_[0].batch.samples == 0)) {
    const auto exchange = [&](const auto& label, auto& numbers, const at::Tensor& values) {
      // Only a call shows whether the model has BatchNorm, whose statistics no one pass would know.
      if (passes_.size() > 1) redo_.set_cause(v1::Redo::CAUSE_NEEDS_ONE_PASS);
      return passes_.size() == 1 &&
             (work_.alone() || exchanger_.collective().Sum(label, numbers, values));
    };
    batch_norm.emplace(runner_.workload(), runner_.replica(), exchange);
  }

  // The whole batch's counts must be known before the first backward, because a gradient that
  // mixes terms can't be re-weighted afterwards.
  const bool announced =
      !parts_.study.needs_divisors() &&
      std::ranges::all_of(passes_, [](const Pass& pass) { return pass.announced.has_value(); });
  if (announced) exchanger_.SendCounts(SumOfCounts(passes_, &Pass::announced), /*blocks=*/false);
  counts_sent_ = announced || exchanger_.assumes_counts();
  if (!counts_sent_ || runner_.gathers()) {
    RehearseLaterPasses(exchanger_.assumes_counts()
                            ? MeanLosses::EmptyKeys(exchanger_.AwaitCounts())
                            : std::set<std::string>());
  }

  // Run each pass forward and backward. The last backward hands the buckets to the agent.
  v1::Report total;
  PendingReport last_pass;
  for (Pass& pass : passes_) {
    if (last_pass) {
      v1::Report report = last_pass();
      if (&pass == &passes_[1]) batch_loss_.SetChangesAside(report, parts_.study);
      ThrowIfError(AddReport(total, report));
    }
    runner_.OnSamples(pass.request, [&] {
      last_pass = EndPass(pass, RunPass(pass, batch_norm ? &*batch_norm : nullptr));
    });
  }

  // Add up the losses, the metrics and the changes to the model's state.
  return [this, total = std::move(total), last_pass = std::move(last_pass),
          exchanges = exchanger_.collective().exchanges(),
          uncompiled = batch_norm && runner_.workload().CompilesBatchNorm()]() mutable {
    ThrowIfError(AddReport(total, last_pass()));
    batch_loss_.AddTo(total);
    if (stream_.ByteSizeLong() > 0) *total.mutable_stream() = stream_;
    if (const std::string name = FirstParameterIn(total.changes());
        !name.empty() && !parts_.keeps_parameter_changes) {
      redo_.set_cause(v1::Redo::CAUSE_CHANGED_PARAMETER);
      redo_.set_message(name);
    }
    total.set_exchanges(exchanges);
    total.set_ran_uncompiled(uncompiled);
    total.set_lr_factor(lr_factor_);
    runner_.state().CheckSize(total);
    return std::move(total);
  };
}

bool TrainingStep::LoadPasses() {
  const v1::DeviceShare& share = work_.assignment().devices(0);
  const Timeline::Scope span = Span("load samples");
  passes_ = parts_.loader.Take(share.range(), share.pass_size());
  data_seconds_ = span.seconds();
  if (passes_.empty()) return true;
  for (const Pass& pass : passes_) {
    if (pass.batch.stream) ThrowIfError(AddStreamNotes(stream_, *pass.batch.stream));
  }
  Sampler& sampler = runner_.sampler(Split::kTrain);
  sampler.AddBookmarkTo(stream_, share.range());
  const auto news = sampler.FindNews(share.range(), stream_);
  if (!news) return true;
  redo_.set_cause(v1::Redo::CAUSE_EPOCH_SIZE);
  *redo_.mutable_epoch() = *news;
  return false;
}

StepResult TrainingStep::RunPass(Pass& pass, WholeBatchNorm* batch_norm) {
  CallOptions options = runner_.OptionsFor(Split::kTrain, pass.range);
  options.is_part = splits_;
  if (&pass != &passes_.front() || exchanger_.assumes_counts()) {
    options.empty_means = MeanLosses::EmptyKeys(exchanger_.AwaitCounts());
  }
  if (batch_norm != nullptr) batch_norm->SetStandingIn(pass.batch.samples == 0);
  FaultPoint("forward");
  while (true) {
    std::optional<Timeline::Scope> forward(std::in_place, parts_.timeline, "", "forward");
    bool repeats = false;
    StepResult result = runner_.Call(pass.batch, options, [&](const StepResult& output) {
      forward.reset();
      pass.batch.data.reset();
      ThrowIfAborted();
      if (!std::exchange(counts_sent_, true)) {
        pass.counted = ReadCounts(output);
        exchanger_.SendCounts(SumOfCounts(passes_, &Pass::counted), /*blocks=*/true);
      }
      const size_t known = options.empty_means.size();
      options.empty_means.merge(MeanLosses::EmptyKeys(exchanger_.AwaitCounts()));
      ThrowIfAborted();
      repeats = options.empty_means.size() > known;
      if (repeats) return;
      if (&pass == &passes_.front()) RunBatchLoss(output, batch_norm);
      Backward(pass, batch_loss_.WithGradient(&pass - passes_.data(), output), batch_norm);
    });
    if (!repeats) return result;
    // A mean of nothing in the whole batch is NaN on one device, which the step may test for. All
    // devices have the same counts, so all run the step and count again.
    parts_.loader.Load(pass);
    RehearseLaterPasses(options.empty_means);
    counts_sent_ = false;
  }
}

void TrainingStep::RunBatchLoss(const StepResult& first_pass, WholeBatchNorm* batch_norm) {
  if (!runner_.gathers()) return;
  batch_loss_.Note(0, passes_.size(), first_pass.gathered);
  if (!batch_loss_.is_needed()) return;
  // Only this call has shown that the step gathers.
  if (passes_.size() > 1 && !has_rehearsed_) redo_.set_cause(v1::Redo::CAUSE_RETRY);
  ThrowIfAborted();
  const Timeline::Scope span = Span("batch loss");
  const auto run = [&] {
    if (!batch_loss_.Run()) redo_.set_cause(v1::Redo::CAUSE_RETRY);
  };
  batch_norm != nullptr ? batch_norm->Without(run) : run();
  ThrowIfAborted();
}

void TrainingStep::RehearseLaterPasses(const std::set<std::string>& empty_means) {
  has_rehearsed_ = true;
  for (size_t i = 1; i < passes_.size() && !must_redo(); ++i) {
    Pass& pass = passes_[i];
    const Timeline::Scope span = Span("forward, for counts");
    CallOptions options = runner_.OptionsFor(Split::kTrain, pass.range);
    options.preserve = true;
    options.empty_means = empty_means;
    runner_.OnSamples(pass.request, [&] {
      runner_.Call(pass.batch, options, [&](const StepResult& output) {
        pass.counted = ReadCounts(output);
        batch_loss_.Note(i, passes_.size(), output.gathered);
      });
    });
  }
}

void TrainingStep::Backward(const Pass& pass, const StepResult& result,
                            WholeBatchNorm* batch_norm) {
  const CountsByName& counts = exchanger_.AwaitCounts();
  if (pass.announced && !parts_.study.needs_divisors() && !exchanger_.assumes_counts()) {
    CheckDivisorsAreKnown(result, counts);
  }
  const double loss_scale = work_.assignment().loss_scale();
  at::Tensor loss = ShareOfLoss(result, counts);
  if (loss.defined() && loss_scale != 1) loss = loss.to(at::kFloat).mul(loss_scale);
  if (batch_norm != nullptr) {
    loss = batch_norm->Join(loss);
    if (exchanger_.collective().has_summed()) parts_.reducer.ExpectExchanges();
  }
  const auto backward = [&] {
    const Timeline::Scope span = Span("backward");
    if (loss.defined()) runner_.workload().Backward(loss);
  };
  if (&pass != &passes_.back()) {
    parts_.reducer.Accumulate(backward, loss_scale);
  } else if (!parts_.reducer.Backward(backward, parts_.bucket_sender(lr_factor_), loss_scale)) {
    redo_.set_cause(v1::Redo::CAUSE_RETRY);
  }
}

// What the call did that is new to this device is looked into before the step is tried again.
PendingReport TrainingStep::EndPass(const Pass& pass, const StepResult& result) {
  for (const std::string& name : runner_.state().unfrozen()) redo_.add_unfrozen(name);
  if (!redo_.unfrozen().empty()) redo_.set_cause(v1::Redo::CAUSE_UNFROZEN);
  const uint64_t seed = runner_.OptionsFor(Split::kTrain, pass.range).seed;
  const bool gathers_too_late = !result.gathered.values.empty() && !batch_loss_.is_needed();
  if (!must_redo() && (gathers_too_late || !parts_.study.Recognizes(pass.request, seed, result))) {
    redo_.set_cause(v1::Redo::CAUSE_RETRY);
  }
  ThrowIfAborted();

  v1::Report report;
  report.set_samples(SizeOf(pass.range));
  parts_.study.AddAttributeChanges(result.attributes, splits_, report);
  if (runner_.job().group_size() == 0 && !pass.batch.outline.empty()) {
    report.mutable_outline()->set_sample(pass.request.indices[0]);
    report.mutable_outline()->mutable_fields()->insert(pass.batch.outline.begin(),
                                                       pass.batch.outline.end());
  }
  return [this,
          call = Measurement::Call{.report = std::move(report), .graphs = ScalarLossGraphs(result)},
          terms = StartReport(result), divisors = StartReading(result.other_divisors),
          pass]() mutable {
    v1::Report& report = call.report;
    runner_.OnSamples(pass.request, [&] {
      // State first: the host's part of that work then overlaps the GPU's.
      runner_.state().AddTensorChanges(report, pass.batch.samples > 0 ? report.samples() : 0);
      report.MergeFrom(terms());
      if (pass.announced) CheckCounts(*pass.announced, report);
      if (pass.counted) CheckCounts(*pass.counted, report, "an earlier call on the same samples");
    });
    call.other_divisors = divisors();
    if (splits_ && !parts_.check.Recognizes(pass.request, call)) {
      redo_.set_cause(v1::Redo::CAUSE_RETRY);
    }
    return std::move(report);
  };
}

void TrainingStep::ThrowIfAborted() {
  if (!must_redo() && exchanger_.dropped()) redo_.set_cause(v1::Redo::CAUSE_RETRY);
  if (must_redo()) ThrowIfError(absl::AbortedError("the attempt is to be redone"));
}

}  // namespace gradsum
