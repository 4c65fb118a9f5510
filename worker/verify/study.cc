#include "worker/verify/study.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "common/base/input_error.h"
#include "common/tensor/guard.h"
#include "worker/model/gradient_hooks.h"
#include "worker/model/terms.h"

namespace gradsum {
namespace {

using Kind = AttributeRole::Kind;
using Obstacle = AttributeChange::Obstacle;

// Two samples are the fewest that BatchNorm takes.
SampleRequest FirstSamples(const TaskRunner& runner, Split split) {
  const v1::Job& job = runner.job();
  const int64_t batch =
      runner.SplitsBatchesOf(split) ? job.batch_size() : job.evaluation().batch_size();
  return SamplesAt(runner, split, 0, std::min<int64_t>(2, batch));
}

// Preferably a different number of samples, which shows what depends on the number.
Parts OtherSamples(const TaskRunner& runner, const SampleRequest& samples) {
  const int64_t size = runner.sampler(samples.split).trial_size();
  Parts others;
  for (const int64_t count : {int64_t{SizeOf(samples) == 1 ? 2 : 1}, SizeOf(samples)}) {
    others.push_back(SamplesAt(runner, samples.split, std::max<int64_t>(size - count, 0), size));
  }
  return others;
}

StepResult SeenIn(const Measurement& measured) {
  StepResult seen{.mean_sites = measured.mean_sites};
  if (!measured.calls.empty()) seen.attributes = measured.calls[0].attributes;
  return seen;
}

// Even on one device: evaluation would go on changing such a parameter, and its changes don't last.
void CheckParameterChanges(Probe& probe, const SampleRequest& samples, StateChanges changes) {
  const Measurement other =
      probe.Terms({OtherSamples(probe.runner(), samples).back()}, {.reads_state = true});
  if (!other.status.ok()) return;
  AddChanges(changes, other.sum.changes());
  for (const v1::StateChange& change : changes) {
    if (!change.is_parameter() || !change.differs()) continue;
    ThrowIfError(SharesDifferOnParameter(change.attribute()));
  }
}

// What only the whole-batch loss changes may depend on the samples, since it sees them all.
void TakeBatchLossChangesForState(Probe& probe, const SampleRequest& samples, uint64_t seed,
                                  const std::vector<AttributeChange>& changes,
                                  std::map<std::string, AttributeRole>& roles) {
  const Measurement step = probe.Terms({samples}, {.call = {.seed = seed}, .step_only = true});
  if (step.calls.empty()) return;
  for (const AttributeChange& change : changes) {
    if (change.obstacle == Obstacle::kNone &&
        std::ranges::count(step.calls[0].attributes, change.name, &AttributeChange::name) == 0) {
      roles[change.name] = {};
    }
  }
}

[[noreturn]] void Refuse(const std::string& name, Obstacle obstacle) {
  const std::string attribute = "the attribute \"" + name + "\"";
  if (obstacle == Obstacle::kGenerator) {
    throw InputError("the step draws from a random generator of its own, in " + attribute +
                     ", so all devices would draw the same numbers.\nFix: draw from the global "
                     "generators of torch, NumPy or random, which gradsum seeds for each call");
  }
  throw InputError(
      "the step keeps state in " + attribute +
      (obstacle == Obstacle::kOutsideModel ? ", outside the model" : ", which is not plain data") +
      ", where other devices and checkpoints don't get it.\nFix: make it a buffer or a frozen "
      "submodule of the model. For a figure to log, return a gradsum.Mean or Sum among the "
      "metrics");
}

}  // namespace

std::vector<int> TaskStudy::TryTraining() {
  const std::vector<at::Tensor>& parameters = runner_.replica().parameters();
  std::vector<int> finished_at(parameters.size(), std::numeric_limits<int>::max());
  if (const SampleRequest samples = FirstSamples(runner_, Split::kTrain); SizeOf(samples) > 0) {
    Probe probe(runner_, Workload::Mode::kTrain);
    const auto backward = [&](const StepResult& result) {
      CountsByName every_term_on;
      for (const auto& [name, term] : result.losses) {
        every_term_on[name] = std::numeric_limits<float>::max();
        if (term.form == Term::Form::kScalar && !result.means.empty()) needs_divisors_ = true;
      }
      int clock = 0;
      const GradientHooks hooks(parameters, [&](int tensor) { finished_at[tensor] = clock++; });
      const at::Tensor loss = ShareOfLoss(result, every_term_on);
      if (loss.defined()) runner_.workload().Backward(loss);
    };
    const Measurement measured =
        probe.Terms({samples}, {.call = {.is_part = true}, .reads_state = true}, backward);
    runner_.state().CheckSize(measured.sum);
    changed_parameter_ = FirstParameterIn(measured.sum.changes());
    if (!changed_parameter_.empty()) CheckParameterChanges(probe, samples, measured.sum.changes());
    Answer(probe, {samples, 0, SeenIn(measured)});
  }
  // Among the parameters that got no gradient, later layers are the likelier to finish first.
  std::vector<int> order(parameters.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](int tensor) { return finished_at[tensor]; });
  return order;
}

void TaskStudy::TryEvaluation() {
  const SampleRequest samples = FirstSamples(runner_, Split::kEval);
  if (SizeOf(samples) == 0) return;
  Probe probe(runner_, Workload::Mode::kTrain);
  Measurement measured = probe.Terms({samples}, {.call = {.is_part = true}});
  gathers_ = runner_.gathers();
  evaluates_whole_batches_ = runner_.workload().CollectsEvaluationBatches() ||
                             (!measured.calls.empty() && !measured.calls[0].norm_layers.empty());
  Answer(probe, {samples, 0, SeenIn(measured)});
}

bool TaskStudy::Recognizes(const SampleRequest& samples, uint64_t seed, const StepResult& result) {
  const auto known_site = [&](const auto& site) {
    return runner_.mean_sites().known.contains(site.first);
  };
  const auto known_attribute = [&](const AttributeChange& change) {
    return runner_.state().IsFlag(change.name) || RolesIn(samples.split).contains(change.name);
  };
  if (std::ranges::all_of(result.mean_sites, known_site) &&
      std::ranges::all_of(result.attributes, known_attribute)) {
    return true;
  }
  question_ = {samples, seed, {.mean_sites = result.mean_sites, .attributes = result.attributes}};
  return false;
}

void TaskStudy::CatchUp() {
  const std::optional<Question> question = std::exchange(question_, std::nullopt);
  if (!question) return;
  Probe probe(runner_, Workload::Mode::kTrain);
  Answer(probe, *question);
}

void TaskStudy::Answer(Probe& probe, const Question& question) {
  const SampleRequest& samples = question.samples;
  probe.LearnMeanSites(samples, question.seen.mean_sites);
  std::map<std::string, AttributeRole>& roles = RolesIn(samples.split);
  const auto is_new = [&](const std::string& name) {
    return !runner_.state().IsFlag(name) && !roles.contains(name);
  };
  if (std::ranges::none_of(question.seen.attributes, is_new, &AttributeChange::name)) return;

  std::map<std::string, AttributeRole> found =
      FindAttributeRoles(probe, samples, OtherSamples(runner_, samples), question.seed);
  if (runner_.gathers() && samples.split == Split::kTrain) {
    TakeBatchLossChangesForState(probe, samples, question.seed, question.seen.attributes, found);
  }
  runner_.state().Rest();
  // An attribute that the experiments didn't change is taken for state.
  for (const AttributeChange& change : question.seen.attributes) {
    found.emplace(change.name, AttributeRole());
  }
  for (const auto& [name, role] : found) {
    if (!is_new(name)) continue;
    // Training may still need what evaluation doesn't.
    if (role.kind == Kind::kLocal && !training_roles_.contains(name)) {
      runner_.workload().attributes().Ignore(name);
    }
    roles[name] = role;
    if (samples.split == Split::kEval && role.kind == Kind::kState && role.depends_on_samples &&
        (role.feeds_back || runner_.workload().Evaluates())) {
      throw InputError("evaluation collects results in the attribute \"" + name +
                       "\", but each device sees only some of the samples.\nFix: use a "
                       "torchmetrics object, such as SumMetric. Or return what it collects as "
                       "Output(predictions=...), and compute the metric from those in evaluate");
    }
  }
}

void TaskStudy::AddAttributeChanges(const std::vector<AttributeChange>& changes, bool splits,
                                    v1::Report& report) const {
  for (const AttributeChange& change : changes) {
    const auto role = training_roles_.find(change.name);
    const bool is_state = role == training_roles_.end() || role->second.kind == Kind::kState;
    if (change.obstacle != Obstacle::kNone) {
      if (is_state && (splits || change.obstacle != Obstacle::kGenerator)) {
        Refuse(change.name, change.obstacle);
      }
      continue;
    }
    // Shares of one size may agree on a value that is not the whole batch's.
    if (splits && is_state && role != training_roles_.end() && role->second.depends_on_samples) {
      ThrowIfError(SharesDifferOn({"the attribute \"" + change.name + '"'}));
    }
    v1::StateChange& added = *report.add_changes();
    added.set_attribute(change.name);
    added.set_data(change.value);
    added.set_may_differ(!is_state);
  }
}

}  // namespace gradsum
