#include "tests/simulation/auditor.h"

#include <absl/strings/match.h>

namespace gradsum::simulation {

void Auditor::OnSurvivor(MemberId id, const Worker& worker) {
  const Device& device = worker.devices().front();
  if (disk_.last_step_kept.empty() || device.replica().buffer < disk_.logged_steps() ||
      device.updater().incarnation() != disk_.last_step_kept.rbegin()->first) {
    return;
  }
  heirs_.insert(id);
  silent_heirs_.insert(id);
}

void Auditor::OnHeard(MemberId id, const Worker& worker, const v1::WorkRequest& message) {
  const Replica& replica = worker.devices().front().replica();
  silent_heirs_.erase(id);
  if (message.has_hello() && !has_begun_ && disk_.IsRolledBack(replica)) {
    schedule_.Note("offers of a state that was rolled back");
  }
  // There is no state to hand over before training begins.
  if (message.has_leave()) heirs_.erase(id);
  if (message.snapshot_part().has_end()) copying_.erase(id);
  if (message.has_committed()) {
    updating_.erase(id);
    Require(!disk_.IsRolledBack(replica), "no state that was rolled back is adopted");
  }
  if (!message.has_failure()) return;
  failed_.insert(id);
  update_has_failed_ |= updating_.contains(id);
}

void Auditor::OnTold(MemberId id, const Worker& worker, const v1::WorkResponse& message) {
  if (message.has_commit()) {
    const int64_t number = message.commit().state().id().number();
    if (std::exchange(commit_, number) != number) holders_.clear();
    holders_[id] = &worker;
    updating_.insert(id);
  }
  if (message.has_stop()) {
    holders_.erase(id);
    copying_.erase(id);
  }
  if (const v1::Assignment& work = message.assignment(); work.shares() > 0) {
    if (work.rank() == work.shares()) schedule_.Note("followers");
    if (work.keeps_gradient()) schedule_.Note("kept gradients");
  }
  if (message.has_snapshot_request()) source_ = id;
  if (message.has_snapshot_request() || message.has_snapshot_part()) copying_.insert(id);
  if (!message.snapshot_part().has_end()) return;
  copying_.clear();
  // A joiner gets no records, so this takes it that writing the log is quicker than a transfer.
  disk_.Flush();
}

void Auditor::OnWorkerLost(MemberId id) {
  has_had_loss_ = true;
  heirs_.erase(id);
  silent_heirs_.erase(id);
  holders_.erase(id);
  if (copying_.erase(id) == 0 || copying_.empty()) return;
  schedule_.Note(id == source_ ? "sources lost in a transfer" : "receivers lost in a transfer");
}

void Auditor::OnBegins(const TrainingBegins& begins) {
  has_begun_ = true;
  const int64_t steps = begins.position.steps();
  Require(heirs_.empty() || steps >= disk_.logged_steps(),
          "no logged step is redone while a worker holds it");
  Require(steps >= disk_.saved_steps(), "no saved step is redone");
  if (steps <= disk_.saved_steps()) return;
  schedule_.Note(problem_.job.checkpoint().enabled() ? "restarts ahead of the checkpoint"
                                                     : "restarts without a checkpoint");
}

void Auditor::OnFinalSave() const {
  if (problem_.has_unlike_devices) return;
  std::set<int> last_bits;
  for (const auto& [id, worker] : holders_) {
    for (const Device& device : worker->devices()) last_bits.insert(device.replica().last_bits);
  }
  Require(last_bits.size() <= 1, "a job whose devices differ doesn't finish");
}

void Auditor::OnTermination(const Termination& termination, bool disk_has_been_full) const {
  if (termination.status.ok()) return;
  if (problem_.flaw == Problem::Flaw::kImpureHook &&
      absl::StrContains(termination.status.message(), "differs between")) {
    return schedule_.Note("impure hooks");
  }
  const bool is_error = !termination.rejoin;
  if (is_error && failed_.empty()) Require(termination.status);
  if (update_has_failed_) return schedule_.Note("failures in the update");
  if (!problem_.on_devices() || !has_begun_ || has_had_loss_ || disk_has_been_full) return;
  const bool is_handover = !is_error && !was_signalled_;
  if (!is_handover && !problem_.job.checkpoint().enabled()) return;
  Require(disk_.saved_steps() == disk_.logged_steps(), "an orderly end keeps every step");
  if (disk_.saved_steps() == 0) return;
  if (is_error) schedule_.Note("steps kept after a failure");
  if (is_handover) schedule_.Note("handovers");
}

}  // namespace gradsum::simulation
