#include "tests/simulation/updater.h"

#include <string>
#include <utility>

#include "common/protocol/clipping.h"
#include "common/protocol/protocol.h"

namespace gradsum::simulation {

Updater::Updater(const Problem& problem, Schedule& schedule, Replica& replica, const Send& send)
    : problem_(problem), schedule_(schedule), replica_(replica), send_(send) {
  // Devices need not build the same model.
  if (problem.on_devices()) replica_.last_bits = schedule.Below(3);
}

bool Updater::Fails(Problem::Flaw flaw) {
  if (!problem_.on_devices()) return false;
  const bool is_tasks = problem_.flaw == flaw && replica_.buffer + 1 == problem_.flawed_step &&
                        schedule_.Below(4) != 0;
  if (!is_tasks && !schedule_.Fault("failing hosts", 200)) return false;
  v1::DeviceEvent event;
  *event.mutable_failure() = ToOutcome(is_tasks ? absl::InvalidArgumentError("the task has failed")
                                                : absl::AbortedError("the host has failed"));
  send_(event);
  return has_failed_ = true;
}

void Updater::Commit(const v1::Commit& commit, const Weights& sum) {
  v1::DeviceEvent event;
  v1::Committed& answer = *event.mutable_committed();
  const bool is_step = commit.kind() == v1::Commit::KIND_STEP;
  const bool is_evaluation = commit.kind() == v1::Commit::KIND_EVALUATION;
  if (is_step && Fails(Problem::Flaw::kFailsInUpdate)) {
    // Half an update. A real device would refuse to save it, but must not even be asked.
    replica_.weights[0] += 1000;
    return;
  }
  if (is_step) Step(commit, sum, answer);
  if (is_evaluation) ++replica_.evaluations;
  const v1::Position& position = commit.state().position();
  replica_.Check(problem_, position.steps(),
                 is_step ? problem_.EvaluatesAfter(position.steps()) : position.evaluation_due());
  incarnation_ = commit.state().id().incarnation();
  answer.set_stops(position.steps() == problem_.stops_after &&
                   (problem_.stops_in_evaluation ? is_evaluation : is_step));
  if (commit.compares()) {
    v1::Fingerprint& fingerprint = *answer.add_fingerprints();
    fingerprint.set_kind(std::to_string(kind_));
    for (const int value : {replica_.last_bits, int{replica_.buffer}}) {
      fingerprint.add_sums(value);
      fingerprint.add_norms(1e4 + value);
    }
  }
  send_(event);
}

void Updater::Step(const v1::Commit& commit, const Weights& sum, v1::Committed& answer) {
  const auto scale =
      static_cast<float>(ClipScale(problem_.job.clip_grad_norm(), commit.grad_norm()));
  for (int i = 0; i < kDense; ++i) {
    const float gradient = sum[i] * scale;
    replica_.velocity[i] += gradient;
    replica_.weights[i] -= replica_.velocity[i];
  }
  replica_.buffer = commit.changes().at(0).data().at(0);
  if (std::exchange(replica_.hash_of_buffer, 0) != 0) answer.add_written(0);
  replica_.made_in = commit.state().id().incarnation();
  replica_.last_bits += kind_;
  if (problem_.flaw == Problem::Flaw::kImpureHook && replica_.buffer == problem_.flawed_step) {
    replica_.last_bits += schedule_.Below(3);
  }
}

void Updater::Save(const v1::SnapshotRequest& request) const {
  if (has_failed_) schedule_.Note("snapshots from failed devices");
  for (v1::SnapshotPart& part : replica_.ToSnapshot(request)) {
    v1::DeviceEvent event;
    *event.mutable_snapshot_part() = std::move(part);
    send_(std::move(event));
  }
}

void Updater::Load(const v1::SnapshotPart& part) {
  if (!part.has_end()) return arriving_.push_back(part);
  const Replica before = replica_;
  Require(replica_.Load(std::exchange(arriving_, {})), "devices get only whole snapshots");
  replica_.Check(problem_, part.state().position().steps(),
                 part.state().position().evaluation_due());
  if (before.buffer == 0) {
    if (replica_.buffer > 0) schedule_.Note("snapshots for joiners");
  } else if (before.buffer < replica_.buffer) {
    schedule_.Note("snapshots for workers that missed a commit");
  } else if (before.last_bits != replica_.last_bits) {
    schedule_.Note("realigned devices");
  }
}

}  // namespace gradsum::simulation
