#include <algorithm>
#include <utility>

#include <absl/strings/str_join.h>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/codec/format.h"
#include "common/job/optimizer_fit.h"
#include "common/job/parameter_groups.h"
#include "common/layout/layout.h"
#include "common/step/agreement.h"
#include "common/step/shares.h"
#include "common/weights/name_list.h"
#include "server/coordinator/coordinator.h"

namespace gradsum {
namespace {

using State = WorkerSeat::State;

absl::Status CheckHello(const v1::WorkerHello& hello, const v1::Job& job) {
  GRADSUM_RETURN_IF_ERROR(CheckProtocol(hello.protocol()));
  v1::WorkRequest request;
  *request.mutable_hello() = hello;
  GRADSUM_RETURN_IF_ERROR(CheckLimits(request));
  if (hello.devices().empty()) return BadInput("it has no device");
  if (hello.max_samples() > 0 &&
      hello.max_samples() < std::min(job.group_size(), job.batch_size())) {
    return BadInput("its --max-samples is ", hello.max_samples(), ", but a group is one pass and ",
                    "group_size is ", job.group_size());
  }
  return absl::OkStatus();
}

}  // namespace

void Coordinator::Welcome(MemberId id, const v1::WorkerHello& hello) {
  const std::string place = absl::StrCat(hello.host(), ": ", absl::StrJoin(hello.devices(), ", "));
  WorkerSeat& worker = roster_.workers[id];
  worker.number = ++workers_seen_;
  worker.name =
      absl::StrCat("worker ", worker.number, " (", Printable(place.substr(0, kMaxNameBytes)), ")");
  if (const absl::Status status = CheckHello(hello, job_); !status.ok()) return Dismiss(id, status);
  if (std::ssize(roster_.workers) > kMaxMembers) {
    return Dismiss(id, BadInput("a job can have at most ", kMaxMembers, " workers"));
  }
  worker.host = hello.host();
  worker.has_other_root = !hello.root().empty() && hello.root() != job_.folder();
  for (const std::string& name : hello.devices()) {
    worker.devices.push_back({.name = Printable(name), .max_samples = hello.max_samples()});
  }
  restarted_ = restarted_ || hello.rejoining();
  // The wait for the first worker was no stall.
  if (!model_ && roster_.workers.size() == 1) moved_at_ = now_;
  v1::Job& job = *ToWorker(id).mutable_job() = JobWithUnfrozen();
  job.set_resumes(resume_.has_value());
  Say(absl::StrCat(worker.name, hello.rejoining() ? " rejoined" : " joined"));
  PassOnWarnings(worker.name + ": ", hello.warnings());
  SayWhoIsMissing();
}

void Coordinator::Admit(MemberId id, const v1::Description& description) {
  WorkerSeat& worker = roster_.workers.at(id);
  if (worker.state != State::kLoading) return;
  if (model_) {
    if (const absl::Status status = CheckAgreement(*model_, description); !status.ok()) {
      return Dismiss(id, status);
    }
  } else if (const absl::Status status =
                 options_.identity.Check(description, resume_ ? &resume_->checkpoint : nullptr);
             !status.ok()) {
    if (!options_.others_may_join) return OnWorkerFailure(id, status);
    if (options_.identity.IsAtHome(worker)) refusal_ = WithContext(status, worker.name);
    moved_at_ = now_;
    return Dismiss(id, status);
  }
  worker.description = description;
  worker.state = State::kLoaded;
  if (!model_) moved_at_ = now_;
  SetUpWorkers();
}

// A new run waits for min_workers that agree, so that the first to load can't have the rest
// refused.
void Coordinator::ChooseModel() {
  // Even a worker at home may be the odd one. If no other comes, the job is what has changed.
  if (!refusal_.ok() && roster_.workers.empty() && now_ - moved_at_ >= options_.patience) {
    return WindDown({refusal_});
  }
  const auto count = [&](State state) {
    return std::ranges::count(roster_.workers, state, [](auto& one) { return one.second.state; });
  };
  const int64_t loaded = count(State::kLoaded);
  const bool is_known = resume_ || options_.identity.earlier;
  const bool no_more_come = count(State::kLoading) == 0 &&
                            (now_ - moved_at_ >= options_.patience ||
                             (!options_.others_may_join && loaded >= options_.min_workers));
  if (loaded == 0 || (!is_known && !no_more_come && loaded < options_.min_workers)) return;
  const std::vector<MemberId> group = options_.identity.LargestGroup(roster_.workers);
  const bool goes_on_with_fewer = no_more_come && (std::ssize(group) < loaded || restarted_);
  if (!is_known && !goes_on_with_fewer && std::ssize(group) < options_.min_workers) return;

  if (const absl::Status status = AdoptModel(roster_.workers.at(group[0]).description);
      !status.ok()) {
    for (const MemberId id : group) OnWorkerFailure(id, status);
    return;
  }
  std::map<MemberId, absl::Status> odd_ones;
  for (const auto& [id, worker] : roster_.workers) {
    if (worker.state != State::kLoaded || std::ranges::binary_search(group, id)) continue;
    odd_ones[id] = CheckAgreement(*model_, worker.description);
  }
  for (const auto& [id, status] : odd_ones) {
    if (!status.ok()) Dismiss(id, status);
  }
  SeatShards();
}

absl::Status Coordinator::AdoptModel(v1::Description description) {
  const int64_t samples = description.train().size();
  GRADSUM_ASSIGN_OR_RETURN(plan_, resume_ ? Plan::Resume(job_, samples, resume_->checkpoint)
                                          : Plan::Create(job_, samples));
  if (resume_) FitToCheckpoint(resume_->checkpoint, description);
  GRADSUM_ASSIGN_OR_RETURN(
      partition_, PartitionEvenly(description.schema(), options_.shards, options_.max_chunk_size,
                                  job_.wire() == v1::WIRE_INT8 ? kInt8Block : 1));
  GRADSUM_RETURN_IF_ERROR(CheckOptimizerFits(job_, description.schema()));
  shards_in_use_ = Layout::Create(partition_)->ShardsInUse();
  evaluation_size_ = description.eval().size();
  if (evaluation_size_ == 0) {
    if (job_.checkpoint().enabled() && !job_.checkpoint().best().key().empty()) {
      return BadInput("checkpoint.best is set, but the task has no evaluation set");
    }
    evaluation_due_ = false;
  }
  if (const auto unused = UnusedGroups(job_.optimizer(), description.schema()); !unused.empty()) {
    return BadInput("the optimizer group \"", unused[0], "\" gets no parameter; names look like \"",
                    ShardedTensors(description.schema())[0].names(0),
                    "\", and the first match wins. Correct the group, or remove it");
  }
  PassOnWarnings("", description.warnings());
  description.clear_warnings();
  if (job_.schedule().warmup_steps() > plan_.total_steps()) {
    Warn(absl::StrCat("schedule.warmup_steps is ", job_.schedule().warmup_steps(),
                      ", but the job has only ", Counted(plan_.total_steps(), "step")));
  }
  model_ = std::move(description);
  return absl::OkStatus();
}

void Coordinator::SetUpWorkers() {
  if (!roster_.ShardsReady()) return;
  for (auto& [id, worker] : roster_.workers) {
    if (worker.state != State::kLoaded) continue;
    worker.state = State::kSettingUp;
    *ToWorker(id).mutable_setup() = WorkerSetup();
  }
}

void Coordinator::OnWorkerFailure(MemberId id, const absl::Status& status) {
  const WorkerSeat& worker = roster_.workers.at(id);
  // A worker that can't load may only lack a file on its host, so the job goes on if another
  // worker has loaded or still might. A failure on samples would recur wherever they went.
  const bool others_may_do = model_.has_value() || roster_.workers.size() > 1 ||
                             workers_seen_ < options_.min_workers || options_.restarted;
  if (worker.state != State::kReady && others_may_do) return Dismiss(id, status);
  // Unless it may be the host's fault. That is tried once for each step.
  const bool another_can_try = options_.others_may_join || roster_.workers.size() > 1;
  if (worker.state == State::kReady && absl::IsAborted(status) && another_can_try &&
      std::exchange(host_blamed_at_, steps_) != steps_) {
    return Dismiss(id, status);
  }
  WindDown({WithContext(status, worker.name)});
}

// One from a dropped attempt counts too: several devices often run out of memory together.
void Coordinator::OnRedo(MemberId id, const v1::Redo& redo) {
  WorkerSeat& worker = roster_.workers.at(id);
  if (!worker.holdings || redo.device() < 0 || redo.device() >= std::ssize(worker.devices)) {
    return Dismiss(id, absl::OutOfRangeError("it asked to redo work that it wasn't given"));
  }
  if (const Attempt* own = AttemptOf(id); own != nullptr && own->id() == redo.attempt()) {
    DropAttemptOf(id);
  }
  if (redo.cause() == v1::Redo::CAUSE_NEEDS_ONE_PASS && job_.group_size() == 0 &&
      !std::exchange(one_pass_, true)) {
    Say("BatchNorm over the whole batch allows one pass per device, so a device that is short of "
        "memory gets a smaller share instead. With group_size it could make several");
  }
  if (redo.cause() == v1::Redo::CAUSE_UNFROZEN) return RestartToTrain(id, redo);
  if (redo.cause() != v1::Redo::CAUSE_OUT_OF_MEMORY) return;

  DeviceSeat& device = worker.devices[redo.device()];
  const std::string what =
      absl::StrCat(device.name, " ran out of memory on ", Counted(redo.samples(), "sample"));
  const bool whole_batch = redo.evaluate() && model_ && model_->evaluates_whole_batches();
  if (redo.samples() > 1 && job_.group_size() == 0 && !whole_batch) {
    // It may have been given the same again before its first report came.
    if (!device.NoteOutOfMemory(redo.samples(), redo.evaluate())) return;
    return Warn(absl::StrCat(worker.name, ": ", what, "; trying again with fewer at a time"));
  }
  const absl::Status status = absl::ResourceExhaustedError(
      absl::StrCat(what, redo.samples() > 1 ? ", which are one group; set a lower group_size" : "",
                   "\n", redo.message().substr(0, kMaxTextBytes)));
  if (roster_.workers.size() > 1) return Dismiss(id, status);
  WindDown({WithContext(status, worker.name)});
}

// The shards' layout is fixed for an incarnation, so a new one takes over from a checkpoint.
void Coordinator::RestartToTrain(MemberId id, const v1::Redo& redo) {
  if (winding_down_) return;
  std::set<std::string> frozen;
  for (const v1::TensorSpec& spec : partition_.schema().kept()) frozen.insert(spec.names(0));
  const std::vector<std::string> names(redo.unfrozen().begin(), redo.unfrozen().end());
  if (names.empty() ||
      !std::ranges::all_of(names, [&](const auto& name) { return frozen.contains(name); })) {
    return Dismiss(id, absl::OutOfRangeError("it unfroze a parameter that the model doesn't have"));
  }
  unfrozen_.insert(names.begin(), names.end());
  const std::string reason = "the task has unfrozen " + ListNames(names);
  Say(reason + ", so the job saves a checkpoint and restarts from it");
  checkpoints_.Demand();
  WindDown({.status = absl::UnavailableError(reason), .rejoin = true, .restart = true});
}

void Coordinator::Dismiss(MemberId id, const absl::Status& reason) {
  Warn(absl::StrCat("going on without ", roster_.workers.at(id).name, ": ", reason.message()));
  if (absl::IsUnavailable(reason)) {
    ToWorker(id).mutable_rejoin()->set_reason(std::string(reason.message()));
  } else {
    *ToWorker(id).mutable_stop() = ToOutcome(WithContext(reason, "this worker can't take part"));
  }
  RemoveWorker(id);
}

// Pings are answered while a task hangs, so only the time tells.
void Coordinator::DropStuckMembers() {
  const absl::Duration limit =
      absl::Minutes(job_.step_timeout_minutes()) * std::max<int64_t>(job_.consistency().steps(), 1);
  if (limit == absl::ZeroDuration()) return;
  const std::string too_long = absl::StrCat(" for ", absl::FormatDuration(limit),
                                            ". If that is no hang, raise step_timeout_minutes");
  std::map<MemberId, std::string> stuck;
  for (const auto& [id, worker] : roster_.workers) {
    if (now_ - worker.active_at <= limit) continue;
    if (const Attempt* attempt = AttemptOf(id)) {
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
    Dismiss(id, absl::DeadlineExceededError(absl::StrCat("it was ", phase, too_long)));
  }
  if (!attempt_ || attempt_->kind() != Attempt::Kind::kTrain || now_ - moved_at_ <= limit) return;
  const std::vector<MemberId> awaited = attempt_->WhoIsAwaited().members;
  const bool all_silent = std::ranges::all_of(attempt_->shares(), [&](const auto& share) {
    return now_ - roster_.workers.at(share.worker).active_at > limit;
  });
  if (all_silent && !awaited.empty() && roster_.shards.contains(awaited[0])) {
    Stop({absl::CancelledError(absl::StrCat(roster_.NamesOf(awaited), " gave no update", too_long)),
          /*rejoin=*/true});
  }
}

void Coordinator::ReleaseLeavingWorkers() {
  if (!std::exchange(anyone_leaving_, false)) return;
  std::vector<MemberId> free;
  for (const auto& [id, worker] : roster_.workers) {
    if (!worker.leaving) continue;
    if (AttemptOf(id) != nullptr) {
      anyone_leaving_ = true;
    } else {
      free.push_back(id);
    }
  }
  for (const MemberId id : free) {
    Say(absl::StrCat(roster_.workers.at(id).name, " left"));
    ToWorker(id).mutable_stop();
    RemoveWorker(id);
  }
}

void Coordinator::RemoveWorker(MemberId id) {
  roster_.workers.erase(id);
  DropAttemptOf(id);
  SayWhoIsMissing();
}

}  // namespace gradsum
