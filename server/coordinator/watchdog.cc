#include "server/coordinator/watchdog.h"

#include <algorithm>
#include <map>
#include <utility>

#include <absl/strings/str_cat.h>

namespace gradsum {
namespace {

using Phase = RunState::Phase;
using State = WorkerInfo::State;

// Null if nothing is.
const char* WhatIsOwed(const WorkerInfo& worker) {
  if (worker.owes_update) return "in the optimizer or a hook";
  return worker.owes_snapshot ? "in copying the run's state" : nullptr;
}

v1::WorkerStatus StatusOf(const WorkerInfo& worker) {
  v1::WorkerStatus status;
  status.set_number(worker.number);
  status.set_host(worker.host);
  status.set_ready(worker.state == State::kReady);
  for (const DeviceStats& stats : worker.devices) {
    v1::DeviceStatus& device = *status.add_devices();
    device.set_name(stats.name);
    device.set_samples(stats.share);
    if (stats.recent_seconds > 0) {
      device.set_samples_per_second(stats.recent_samples / stats.recent_seconds);
    }
    *device.mutable_memory() = stats.memory;
  }
  return status;
}

}  // namespace

void Watchdog::ReportStall() {
  if (std::exchange(attempt_, dispatcher_.last_attempt()) != dispatcher_.last_attempt()) {
    stall_after_ = std::max(2 * run_.options.patience, 3 * dispatcher_.expected_time());
  }
  const absl::Duration waited = run_.now - run_.moved_at;
  if (waited < stall_after_) return;
  const std::string awaited = WaitingFor();
  if (awaited.empty()) {
    if (run_.phase == Phase::kTraining || (run_.model && members_.ReadyWorkers().empty())) {
      run_.moved_at = run_.now;
    }
    return;
  }
  stall_after_ = 2 * waited;
  run_.out.Warn(absl::StrCat("no progress for ",
                             absl::FormatDuration(absl::Trunc(waited, absl::Seconds(1))),
                             " after step ", run_.steps, ": waiting for ", awaited));
}

std::string Watchdog::WaitingFor() const {
  const Attempt* attempt = dispatcher_.Current();
  if (const auto& all = dispatcher_.attempts(); attempt == nullptr && !all.empty()) {
    attempt = all.front().Arrived() ? nullptr : &all.front();
  }
  if (attempt != nullptr) {
    Attempt::Awaited awaited = attempt->WhoIsAwaited();
    // Each piece of an evaluation is an attempt of its own.
    for (const Attempt& piece : dispatcher_.attempts()) {
      if (&piece == attempt || piece.kind() != Attempt::Kind::kEvaluate) continue;
      awaited.members.push_back(piece.shares().front().worker);
    }
    return absl::StrCat(members_.NamesOf(awaited.members), " ", awaited.phase);
  }
  for (const auto& [id, worker] : members_.workers) {
    if (const char* phase = WhatIsOwed(worker)) return absl::StrCat(worker.name, " ", phase);
  }
  if (std::string awaited = checkpointer_.WaitingFor(); !awaited.empty()) return awaited;
  for (const auto& [state, phase] :
       {std::pair(State::kLoading, " in loading the task"),
        std::pair(State::kSettingUp, " in connecting to its devices and the shards")}) {
    std::vector<MemberId> workers;
    for (const auto& [id, worker] : members_.workers) {
      if (worker.state == state) workers.push_back(id);
    }
    if (!workers.empty()) return members_.NamesOf(workers) + phase;
  }
  for (const auto& [id, worker] : members_.workers) {
    if (worker.unanswered != 0) return worker.name + " in a batch that is no longer needed";
  }
  return "";
}

std::optional<Termination> Watchdog::DropStuckMembers() {
  const absl::Duration limit = absl::Minutes(run_.job.step_timeout_minutes()) *
                               std::max<int64_t>(run_.job.consistency().steps(), 1);
  if (limit == absl::ZeroDuration()) return std::nullopt;
  const std::string too_long = absl::StrCat(" for ", absl::FormatDuration(limit),
                                            ". If that is no hang, raise step_timeout_minutes");
  std::map<MemberId, std::string> stuck;
  for (const auto& [id, worker] : members_.workers) {
    if (run_.now - worker.active_at <= limit) continue;
    if (const char* phase = WhatIsOwed(worker)) {
      stuck[id] = phase;
    } else if (const Attempt* attempt = dispatcher_.AttemptOf(id)) {
      const Attempt::Awaited awaited = attempt->WhoIsAwaited();
      if (std::ranges::count(awaited.members, id) > 0) stuck[id] = awaited.phase;
    } else if (worker.unanswered != 0) {
      stuck[id] = "in a batch";
    } else if (worker.state == State::kSettingUp) {
      stuck[id] = "in connecting";
    } else if (worker.state == State::kLoading && worker.has_built_task) {
      stuck[id] = "in trying the task on a few samples";
    }
  }
  for (const auto& [id, phase] : stuck) {
    members_.Dismiss(id, absl::DeadlineExceededError(absl::StrCat("it was ", phase, too_long)));
  }

  const Attempt* step = dispatcher_.Current();
  if (step == nullptr || step->kind() != Attempt::Kind::kTrain) return std::nullopt;
  const std::vector<MemberId> awaited = step->WhoIsAwaited().members;
  const bool all_silent = run_.now - run_.moved_at > limit &&
                          std::ranges::all_of(step->shares(), [&](const auto& share) {
                            return run_.now - members_.workers.at(share.worker).active_at > limit;
                          });
  if (!all_silent || awaited.empty() || !members_.shards.contains(awaited[0])) return std::nullopt;
  return Termination{
      absl::CancelledError(absl::StrCat(members_.NamesOf(awaited), " gave no update", too_long)),
      /*rejoin=*/true};
}

v1::JobStatus Watchdog::Status() const {
  using Job = v1::JobStatus;
  Job status;
  status.set_task(run_.job.task());
  status.set_step(run_.steps);
  status.set_checkpoint_step(checkpointer_.saved_steps());
  status.set_shards_needed(run_.options.shards);
  if (run_.model) {
    status.set_total_steps(run_.plan.total_steps());
    status.set_total_epochs(run_.plan.total_epochs());
    status.set_epoch(run_.plan.EpochOfLast(std::max<int64_t>(run_.steps, 1)));
  }
  // Once the run has ended, nobody keeps track of who leaves.
  if (run_.phase == Phase::kEnded) {
    const bool finished = run_.stopping && run_.stopping->status.ok();
    status.set_state(finished ? Job::STATE_FINISHED : Job::STATE_STOPPED);
    return status;
  }
  status.set_shards(static_cast<int>(members_.shards.size()));
  for (const auto& [id, worker] : members_.workers) *status.add_workers() = StatusOf(worker);

  const bool computing =
      run_.phase == Phase::kTraining && (!dispatcher_.attempts().empty() ||
                                         std::ranges::any_of(members_.workers, [](const auto& one) {
                                           return one.second.owes_update;
                                         }));
  const bool waits_for_checkpoint =
      !computing && !checkpointer_.WaitingFor().empty() && !members_.ReadyWorkers().empty();
  if (run_.phase == Phase::kSaving || run_.stopping || waits_for_checkpoint) {
    status.set_state(Job::STATE_SAVING);
  } else if (computing) {
    status.set_state(run_.evaluation_due ? Job::STATE_EVALUATING : Job::STATE_TRAINING);
    if (run_.now - run_.moved_at >
        std::max(run_.options.patience, 3 * dispatcher_.expected_time())) {
      status.set_waiting_for(WaitingFor());
    }
  } else {
    status.set_state(Job::STATE_WAITING);
    const std::string missing = members_.WhoIsMissing();
    status.set_waiting_for(missing.empty() ? WaitingFor() : missing);
  }
  return status;
}

}  // namespace gradsum
