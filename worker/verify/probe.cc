#include "worker/verify/probe.h"

#include <memory>
#include <string_view>
#include <utility>

#include <ATen/ops/arange.h>
#include <absl/cleanup/cleanup.h>

#include "common/base/random.h"
#include "common/protocol/tally.h"
#include "common/tensor/guard.h"
#include "common/tensor/real.h"
#include "worker/model/batch_loss.h"
#include "worker/model/gathered.h"
#include "worker/model/gradient_hooks.h"
#include "worker/model/mean_losses.h"
#include "worker/model/terms.h"

namespace gradsum {
namespace {

using Observer = std::function<void(const at::RecordFunction&)>;

// ATen's callbacks are plain functions, with no room for state. Null on autograd's threads.
thread_local const Observer* observer = nullptr;

std::unique_ptr<at::ObserverContext> OnOperator(const at::RecordFunction& call) {
  if (observer != nullptr) (*observer)(call);
  return nullptr;
}

// Runs `body`, and shows `observe` each operator that this thread calls meanwhile.
void WatchOperators(const Observer& observe, const std::function<void()>& body) {
  observer = &observe;
  const at::CallbackHandle callback = at::addThreadLocalCallback(
      at::RecordFunctionCallback(OnOperator).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  const absl::Cleanup stop = [callback] {
    at::removeCallback(callback);
    observer = nullptr;
  };
  body();
}

std::set<std::string> EmptyMeansOf(const Measurement& measured) {
  return MeanLosses::EmptyKeys({measured.sum.divisors().begin(), measured.sum.divisors().end()});
}

StepResult StandInForBatchLoss(const Gathered& batch) {
  at::Tensor sum;
  for (const auto& [name, value] : batch.values) {
    for (const at::Tensor& tensor : value.tensors) {
      const at::Tensor numbers = AsReal(tensor).reshape({-1}).to(at::kFloat);
      // Weights that a change of order would not keep.
      const at::Tensor weights =
          at::arange(numbers.numel(), numbers.options().requires_grad(std::nullopt)).sin_().add_(2);
      const at::Tensor part = numbers.square().log1p().mul(weights).sum();
      sum = sum.defined() ? sum.add(part) : part;
    }
  }
  const Number total = sum.defined() ? Number(sum) : Number(0);
  return {.losses = {{kStandInForBatchLoss, {Term::Form::kMean, total, batch.samples}}}};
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
  const auto keep_coarsest = [&](const at::RecordFunction& call) {
    const Tolerance needed = ToleranceFor(call);
    if (needed.loss > tolerance_.loss) tolerance_ = needed;
  };
  Measurement measured;
  for (const v1::Precision precision : {v1::PRECISION_FP32, runner_.job().precision()}) {
    precision_ = precision;
    tolerance_ = {};
    WatchOperators(keep_coarsest, [&] {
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
  Run run = {own, backward};
  if (parts.size() > 1 && runner_.gathers() && !own.step_only) {
    ProbeOptions step_only = own;
    step_only.step_only = true;
    const std::function<void(const StepResult&)> keep = [&](const StepResult& output) {
      run.gathered.push_back(AsLeaves(output.gathered));
    };
    Run rehearsal = {step_only, keep};
    Measurement rehearsed = RunParts(parts, rehearsal);
    if (!rehearsed.status.ok()) return rehearsed;
  }
  Measurement measured = RunParts(parts, run);
  if (run.batch_loss_failed && !absl::IsResourceExhausted(measured.status) &&
      SizeOf(Join(parts)) < runner_.job().batch_size() && measured.calls.empty()) {
    run.uses_stand_in = true;
    measured = RunParts(parts, run);
  }
  if (!measured.status.ok()) return measured;
  // As in training.
  own.call.empty_means = EmptyMeansOf(measured);
  const bool repeats = parts.size() > 1 && !backward && options.call.empty_means.empty() &&
                       !own.call.empty_means.empty();
  return repeats ? Terms(parts, own) : measured;
}

Measurement Probe::RunParts(const Parts& parts, Run& run) {
  if (run.options.draws != nullptr) run.options.draws->Rewind();
  Measurement measured;
  for (const SampleRequest& part : parts) {
    measured.status =
        Guard([&] { runner_.OnSamples(part, [&] { AddCall(part, run, measured); }); });
    if (measured.status.ok()) continue;
    measured.failed_size = SizeOf(part);
    break;
  }
  return measured;
}

v1::Report Probe::RunBatchLoss(const StepResult& output, size_t call, int64_t samples, Run& run) {
  std::vector<Gathered> calls;
  std::ranges::transform(run.gathered, std::back_inserter(calls), AsLeaves);
  if (calls.empty()) calls.push_back(AsLeaves(output.gathered));
  call = std::min(call, calls.size() - 1);
  CallOptions options = run.options.call;
  options.seed = Mix(Mix(options.seed));
  options.torch_seed.reset();
  BatchLoss loss(std::move(calls), [&](const Gathered& batch) {
    if (run.uses_stand_in) return StandInForBatchLoss(batch);
    run.batch_loss_failed = true;
    StepResult terms = runner_.CallBatchLoss(batch, options);
    run.batch_loss_failed = false;
    return terms;
  });
  v1::Report terms = loss.StartReport(call, call + 1, samples)();
  if (!run.backward) return terms;
  if (!run.options.only_loss) loss.Backward(call, call + 1, run.options.loss_scale);
  run.backward(loss.WithGradient(call, output));
  return terms;
}

void Probe::AddCall(SampleRequest part, Run& run, Measurement& measured) {
  const ProbeOptions& options = run.options;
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
  v1::Report batch_terms;
  StepResult result = runner_.Call(batch, options.call, [&](const StepResult& output) {
    drawing.reset();
    call.norm_layers = fixed_batch_norm_.TakeLayers();
    call.other_generators.second = workload.OtherGenerators();
    if (runner_.gathers() && !options.step_only) {
      batch_terms = RunBatchLoss(output, measured.calls.size(), SizeOf(part), run);
    } else if (run.backward) {
      run.backward(output);
    }
  });
  call.report = ReadReport(result);
  AddBatchTerms(call.report, batch_terms);
  for (const auto& [name, term] : TermsOf(batch_terms)) measured.batch_terms.insert(name);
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
  const std::vector<at::Tensor> parameters = runner_.replica().trained();
  for (const at::Tensor& parameter : parameters) parameter.mutable_grad().reset();
  // Each gradient moves to the host as it comes, so the check needs no more of a GPU than a step.
  std::vector<at::Tensor> sums(parameters.size());
  const auto move_to_host = [&](int tensor) {
    const at::Tensor own = std::exchange(parameters[tensor].mutable_grad(), {});
    if (!own.defined()) return;
    const at::Tensor moved = AsReal(own.detach()).to(at::kCPU, at::kFloat);
    at::Tensor& sum = sums[tensor];
    sum = !sum.defined() ? moved : sum.is_sparse() ? moved.add(sum) : sum.add(moved);
  };
  Measurement measured = Terms(parts, options, [&](StepResult result) {
    if (options.only_loss) {
      std::erase_if(result.losses,
                    [&](const auto& loss) { return loss.first != *options.only_loss; });
    }
    const at::Tensor loss = ShareOfLoss(result, batch_counts ? *batch_counts : ReadCounts(result));
    const GradientHooks hooks(parameters, move_to_host);
    if (loss.defined()) runner_.workload().Backward(loss.mul(options.loss_scale));
  });
  for (int i = 0; i < std::ssize(parameters); ++i) {
    move_to_host(i);
    if (sums[i].defined() && options.loss_scale != 1) sums[i] = sums[i].div(options.loss_scale);
  }
  measured.gradients = std::move(sums);
  return measured;
}

std::vector<int64_t> Probe::InputShape(const SampleRequest& samples) {
  std::optional<std::vector<int64_t>> shape;
  const auto keep_first = [&](const at::RecordFunction& call) {
    const std::string_view op = call.name();
    if (shape || (op != "aten::convolution" && op != "aten::linear" && op != "aten::embedding")) {
      return;
    }
    const at::Tensor& input = call.inputs()[op == "aten::embedding" ? 1 : 0].toTensor();
    if (input.dim() > 0 && !input.is_nested()) shape = input.sizes().slice(1).vec();
  };
  WatchOperators(keep_first, [&] { Terms({samples}); });
  return shape.value_or(std::vector<int64_t>());
}

// A place in a loop over the samples is called twice as often when each sample is taken twice.
bool Probe::LearnMeanSites(const SampleRequest& samples, const std::map<std::string, int>& seen) {
  MeanSites& sites = runner_.mean_sites();
  std::map<std::string, int> open = seen;
  std::erase_if(open, [&](const auto& site) { return sites.known.contains(site.first); });
  const size_t before = sites.per_sample.size();
  const auto settle = [&](const std::string& site, bool per_sample) {
    sites.known.insert(site);
    if (per_sample) sites.per_sample.insert(site);
  };
  // In halves, so that twice the samples still fit in memory.
  for (const SampleRequest& half : CutEvenly(samples, SizeOf(samples) > 2 ? 2 : 1)) {
    if (open.empty()) break;
    const ProbeOptions as_part = {.call = {.is_part = true}};
    Measurement once = Terms({half}, as_part);
    Measurement twice = Terms({Join({half, half})}, as_part);
    if (absl::IsResourceExhausted(twice.status) && SizeOf(samples) > 2) ThrowIfError(twice.status);
    if (!once.status.ok() || !twice.status.ok()) continue;
    for (const auto& [site, calls] : once.mean_sites) {
      if (open.erase(site) > 0) settle(site, twice.mean_sites[site] == 2 * calls);
    }
  }
  for (const auto& [site, calls] : open) settle(site, calls > 1 && calls == SizeOf(samples));
  return sites.per_sample.size() > before;
}

}  // namespace gradsum
