#include "worker/verify/probe.h"

#include <utility>

#include "common/base/random.h"
#include "common/protocol/tally.h"
#include "common/tensor/guard.h"
#include "worker/model/mean_losses.h"
#include "worker/model/terms.h"

namespace gradsum {
namespace {

std::set<std::string> EmptyMeansOf(const Measurement& measured) {
  return MeanLosses::EmptyKeys({measured.sum.divisors().begin(), measured.sum.divisors().end()});
}

}  // namespace

Probe::Probe(TaskRunner& runner, Workload::Mode training_mode)
    : runner_(runner),
      training_mode_(training_mode),
      precision_(runner.job().precision()),
      fixed_batch_norm_(runner.workload(), runner.replica()) {
  runner_.workload().SetProbing(true);
  // Fixed statistics need no second sample either.
  runner_.workload().SyncBatchNorm(true);
}

Probe::~Probe() {
  for (const at::Tensor& parameter : runner_.replica().trained()) parameter.mutable_grad().reset();
  runner_.TakeFailedSamples();
  Guard([&] {
    runner_.workload().SyncBatchNorm(false);
    runner_.state().Rest();
    runner_.workload().SetProbing(false);
  }).IgnoreError();
}

Measurement Probe::Calibrate(const SampleRequest& samples, bool with_gradients) {
  Measurement measured;
  for (const v1::Precision precision : {v1::PRECISION_FP32, runner_.job().precision()}) {
    precision_ = precision;
    tolerance_ = WatchPrecision([&] {
      measured = Terms({samples}, {.call = {.with_gradients = with_gradients, .is_part = false}});
    });
    if (measured.status.ok() || precision == runner_.job().precision()) break;
  }
  return measured;
}

Measurement Probe::Terms(const Parts& parts, const ProbeOptions& options,
                         const std::function<void(const StepResult&)>& backward) {
  ProbeOptions own = options;
  own.call.mode = parts[0].split == Split::kTrain ? training_mode_ : Workload::Mode::kEval;
  own.call.precision = precision_;
  own.call.preserve = true;
  own.call.is_part = options.call.is_part || parts.size() > 1;
  if (options.draws != nullptr) options.draws->Rewind();
  Measurement measured;
  for (const SampleRequest& part : parts) {
    measured.status =
        Guard([&] { runner_.OnSamples(part, [&] { AddCall(part, own, backward, measured); }); });
    if (measured.status.ok()) continue;
    measured.failed_size = SizeOf(part);
    return measured;
  }
  // As in training.
  own.call.empty_means = EmptyMeansOf(measured);
  const bool repeats = parts.size() > 1 && !backward && options.call.empty_means.empty() &&
                       !own.call.empty_means.empty();
  return repeats ? Terms(parts, own) : measured;
}

void Probe::AddCall(SampleRequest part, const ProbeOptions& options,
                    const std::function<void(const StepResult&)>& backward, Measurement& measured) {
  Workload& workload = runner_.workload();
  // So that what is drawn once for a batch is the same for each of its parts.
  part.collate_seed = Mix(options.call.seed);
  workload.data().Fetch(part);
  std::optional<Draws::Scope> drawing;
  if (options.draws != nullptr) drawing.emplace(*options.draws, SizeOf(part));
  const LoadedBatch batch = workload.data().Take(part);
  if (!batch.data) return;

  Measurement::Call call;
  call.other_generators.first = workload.OtherGenerators();
  fixed_batch_norm_.TakeLayers();
  StepResult result = runner_.Call(batch, options.call, [&](const StepResult& output) {
    drawing.reset();
    call.norm_layers = fixed_batch_norm_.TakeLayers();
    call.other_generators.second = workload.OtherGenerators();
    if (backward) backward(output);
  });
  call.report = ReadReport(result);
  call.report.set_samples(SizeOf(part));
  if (options.reads_state) {
    runner_.state().AddTensorChanges(call.report, SizeOf(part), /*thorough=*/true);
  }
  call.other_divisors = StartReading(result.other_divisors)();
  call.graphs = ScalarLossGraphs(result);
  call.attributes = std::move(result.attributes);
  for (const bool is_metric : {false, true}) {
    for (const auto& [name, term] : is_metric ? result.metrics : result.losses) {
      if (term.form == Term::Form::kScalar) measured.scalars.insert({is_metric, name});
    }
  }
  for (const auto& [site, calls] : result.mean_sites) measured.mean_sites[site] += calls;
  ThrowIfError(AddReport(measured.sum, call.report));
  measured.calls.push_back(std::move(call));
}

Measurement Probe::Gradients(const Parts& parts, ProbeOptions options) {
  if (parts[0].split == Split::kEval || !options.call.with_gradients) return Terms(parts, options);
  // As in training, the counts are needed before the first backward.
  std::optional<CountsByName> batch_counts;
  if (parts.size() > 1) {
    Measurement forward = Terms(parts, options);
    if (!forward.status.ok()) return forward;
    options.call.empty_means = EmptyMeansOf(forward);
    CountsByName& counts =
        batch_counts.emplace(forward.sum.divisors().begin(), forward.sum.divisors().end());
    for (const v1::Term& term : forward.sum.losses()) counts[term.name()] = term.count();
  }
  for (const at::Tensor& parameter : runner_.replica().trained()) parameter.mutable_grad().reset();
  Measurement measured = Terms(parts, options, [&](StepResult result) {
    if (options.only_loss) {
      std::erase_if(result.losses,
                    [&](const auto& loss) { return loss.first != *options.only_loss; });
    }
    const at::Tensor loss = ShareOfLoss(result, batch_counts ? *batch_counts : ReadCounts(result));
    if (loss.defined()) runner_.workload().Backward(loss.mul(options.loss_scale));
  });
  for (const at::Tensor& parameter : runner_.replica().trained()) {
    at::Tensor gradient = std::exchange(parameter.mutable_grad(), {});
    if (gradient.defined()) gradient = gradient.detach().to(at::kCPU, at::kFloat);
    if (gradient.defined() && options.loss_scale != 1) gradient = gradient.div(options.loss_scale);
    measured.gradients.push_back(std::move(gradient));
  }
  return measured;
}

}  // namespace gradsum
