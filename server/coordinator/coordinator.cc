#include "server/coordinator/coordinator.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/protocol/state_changes.h"
#include "common/serialization/name_list.h"
#include "server/coordinator/announcements.h"
#include "server/coordinator/update_site.h"
#include "server/metrics/metrics_log.h"

namespace gradsum {

using Kind = Attempt::Kind;
using Phase = RunState::Phase;

Coordinator::Coordinator(v1::Job job, CoordinatorOptions options,
                         std::unique_ptr<ConsistencyPolicy> policy,
                         std::optional<StoredCheckpoint> resume)
    : run_(std::move(job), std::move(options), std::move(resume)),
      policy_(std::move(policy)),
      members_(run_, policy_->ShardSetup(run_.job),
               [this](MemberId worker) {
                 dispatcher_.DropAttemptOf(worker);
                 if (keeper_) keeper_->OnWorkerRemoved(worker);
               }),
      dispatcher_(run_, members_, [this](const Attempt& attempt) {
        if (attempt.kind() == Kind::kTrain) policy_->OnDropped(parts_, attempt);
      }) {}

Commands Coordinator::Flush() {
  while (run_.phase < Phase::kSaving && Advance()) {
  }
  return run_.out.Take();
}

bool Coordinator::Advance() {
  // Close the attempt under way: commit it, skip its step, or leave its batch to be given out
  // again.
  if (run_.stopping) dispatcher_.DropAll();
  if (std::optional<Attempt> attempt = dispatcher_.TakeCompleted()) {
    if (attempt->kind() == Kind::kTrain) {
      run_.StopOnError(FinishStep(*attempt));
    } else {
      run_.version = attempt->id();
    }
    return true;
  }
  members_.ReleaseLeavingWorkers([&](MemberId id) {
    return dispatcher_.AttemptOf(id) != nullptr || (keeper_ && keeper_->Needs(id));
  });
  if (dispatcher_.Current() != nullptr) return false;
  if (run_.phase == Phase::kGathering && !Gather()) return false;

  // Wait until the workers have made the last commit, and those that lack the state have got it.
  if (!keeper_->Settle()) return false;
  const size_t open_attempts = dispatcher_.attempts().size();
  if (std::optional<Evaluator::Result> evaluation = evaluator_.Collect()) {
    keeper_->CommitEvaluation(std::move(evaluation->record), evaluation->scored);
    return true;
  }
  // A worker whose piece was collected may now be free to leave.
  if (dispatcher_.attempts().size() < open_attempts) return true;

  // Decide whether the run goes on, and save it if that is due.
  const absl::Status skips = run_.skipped.Check();
  const bool at_end = run_.is_at_end() && !keeper_->IsLost();
  const bool needs_trial = (at_end || !skips.ok()) && run_.skipped.in_doubt();
  const bool finished = at_end && skips.ok() && !needs_trial && !run_.skipped.diverged();
  if (!needs_trial) run_.StopOnError(skips);
  if (run_.stopping) dispatcher_.DropAll();
  if (!checkpointer_.Advance(finished, *keeper_)) return false;
  if (finished) {
    if (keeper_->PrepareSave()) SaveFinalModel();
    return false;
  }
  if (run_.stopping) {
    Terminate(*run_.stopping);
    return false;
  }

  // Give out the next work.
  std::vector<MemberId> workers = members_.ReadyWorkers();
  std::erase_if(workers, [&](MemberId id) {
    const WorkerInfo& worker = members_.workers.at(id);
    return worker.unanswered != 0 || !keeper_->CanWork(worker);
  });
  if (needs_trial) {
    policy_->TryWeights(parts_, workers);
    if (!run_.skipped.in_doubt()) return true;
  } else if (!run_.evaluation_due) {
    policy_->Schedule(parts_, std::move(workers));
  } else {
    evaluator_.Schedule(workers);
  }
  const Attempt* current = dispatcher_.Current();
  return run_.stopping || (current != nullptr && current->Complete());
}

bool Coordinator::Gather() {
  const CoordinatorOptions& options = run_.options;
  if (!run_.model && !run_.stopping) admission_.ChooseModel();
  if (run_.stopping) {
    Terminate(*run_.stopping);
    return false;
  }
  members_.SetUp();
  // Members that were told that training is done don't wait long for a server that died just then.
  const bool lacks_members =
      members_.workers.empty() || std::ssize(members_.shards) < options.shards;
  if (run_.resumes_at_end && lacks_members && run_.now >= 2 * options.patience) {
    run_.out.Say("training is done, so the job ends without the members that haven't come");
    run_.phase = Phase::kSaving;
    run_.out.Add<IoRequest>(SaveModelFromCheckpoint{});
    return false;
  }
  if (!run_.model) return false;
  if (!keeper_) {
    keeper_ = run_.updates_on_devices() ? MakeWorkerKeeper(parts_, checkpointer_)
                                        : MakeShardKeeper(parts_);
  }
  const std::vector<MemberId> workers = members_.ReadyWorkers();
  // Some workers may have been lost since the start. But the same bits need the same layout.
  const bool fewer_will_do =
      (run_.resumes_at_end || (members_.restarted() && !run_.job.deterministic())) &&
      run_.now - run_.moved_at >= options.patience;
  const bool enough = std::ssize(workers) >= (fewer_will_do ? 1 : options.min_workers);
  if (!keeper_->Establish(workers, enough) || !enough) return false;
  run_.phase = Phase::kTraining;
  checkpointer_.StartTimer();
  AnnounceTraining(parts_, *policy_, workers, checkpointer_.Position(),
                   keeper_->RecoveredRecords());
  return true;
}

absl::Status Coordinator::FinishStep(const Attempt& attempt) {
  GRADSUM_ASSIGN_OR_RETURN(const v1::Report total, attempt.TotalReport());
  GRADSUM_ASSIGN_OR_RETURN(ConsistencyPolicy::Verdict verdict,
                           policy_->Judge(run_, attempt, total));
  if (verdict.steps.empty()) return absl::OkStatus();
  planner_.OnStep(attempt);
  int64_t batch = attempt.inputs().batch;
  GRADSUM_RETURN_IF_ERROR(run_.NoteStream(batch, total.stream()));
  const bool has_own_optimizer = run_.model && run_.model->has_own_optimizer();
  for (Record& record : verdict.steps) {
    record.step = ++run_.steps;
    record.epoch = run_.plan.EpochOfLast(run_.steps);
    record.lr =
        has_own_optimizer ? total.own_lr() : record.lr * run_.job.optimizer().defaults().lr();
    record.skipped =
        !verdict.commits || !std::isfinite(record.loss) || !std::isfinite(record.grad_norm);
    run_.batches.NoteDone(batch++);
    run_.skipped.Note(record);
    if (run_.skipped.in_a_row() != 1) continue;
    run_.out.Warn(absl::StrCat("skipped step ", run_.steps, ": ", run_.skipped.cause()));
  }
  run_.plan.AdvanceTo(run_.steps);
  run_.DecideOnEvaluation();
  run_.record = ToTimelessJson(verdict.steps.back());

  // This is the commit.
  keeper_->CommitSteps(attempt, total, std::move(verdict.steps), verdict.commits);
  if (!verdict.commits) return absl::OkStatus();
  if (!attempt.inputs().keeps_gradient) run_.version = attempt.id();
  for (const Attempt::Share& share : attempt.shares()) {
    members_.workers.at(share.worker).last_counted = attempt.assigned_id();
  }
  ExplainBatchNormCost(total, run_.out);
  return absl::OkStatus();
}

void Coordinator::SaveFinalModel() {
  run_.phase = Phase::kSaving;
  SaveModel save = {.version = run_.version,
                    .setup = members_.WorkerSetup(),
                    .steps = run_.steps,
                    .is_only_copy = checkpointer_.saved_steps() != run_.steps};
  // Workers that hold the only copy must stay ready for a server that is started again.
  if (!save.is_only_copy || !run_.updates_on_devices()) {
    for (const auto& [id, worker] : members_.workers) members_.ToWorker(id).mutable_finishing();
    for (const auto* shards : {&members_.shards, &members_.spares}) {
      for (const auto& [id, shard] : *shards) run_.out.ToShard(id).mutable_finishing();
    }
  }
  const StateChanges& in_eval_mode = evaluator_.eval_mode_changes().changes();
  if (CheckSharesAgree(in_eval_mode, run_.partition.schema()).ok()) save.changes = in_eval_mode;
  keeper_->BeginFinalSave(save);
  run_.out.Add<IoRequest>(std::move(save));
}

void Coordinator::Terminate(Termination termination) {
  if (std::exchange(run_.phase, Phase::kEnded) == Phase::kEnded) return;
  if (run_.stopping && !run_.stopping->rejoin && termination.rejoin) termination = *run_.stopping;
  if (termination.restart && (checkpointer_.last_failed() || keeper_->IsLost())) {
    termination = {absl::InternalError(absl::StrCat(
        termination.status.message(), ", but the job can't restart without a checkpoint"))};
  }
  if (absl::IsCancelled(termination.status)) {
    const int64_t saved = checkpointer_.saved_steps();
    const bool lives_on = termination.rejoin && run_.options.others_may_join &&
                          saved < run_.steps && run_.lineage.incarnation != 0 && keeper_ &&
                          !keeper_->IsLost();
    termination.status = absl::CancelledError(absl::StrCat(
        termination.status.message(), "; ",
        lives_on    ? "the job goes on from its workers' state"
        : saved > 0 ? absl::StrCat("the job resumes from its checkpoint at step ", saved)
                    : "the job has no checkpoint, so it starts over"));
  }
  run_.stopping = termination;
  run_.out.Add(std::move(termination));
}

Commands Coordinator::OnWorker(MemberId id, const v1::WorkRequest& request) {
  if (run_.phase == Phase::kEnded) return {};
  if (!members_.workers.contains(id)) {
    if (request.has_hello() && run_.phase != Phase::kSaving) {
      members_.AddWorker(id, request.hello());
    }
    return Flush();
  }
  WorkerInfo& worker = members_.workers.at(id);
  worker.active_at = run_.now;
  if ((keeper_ && keeper_->OnMessage(id, request)) || run_.phase == Phase::kSaving) return Flush();
  if (worker.unanswered == std::max(request.report().attempt(), request.redo().attempt())) {
    worker.unanswered = 0;
  }
  if (const absl::Status status = CheckLimits(request); !status.ok()) {
    members_.Dismiss(id, status);
  } else if (request.has_loaded()) {
    admission_.OnLoaded(id, request.loaded());
  } else if (request.has_failure()) {
    dispatcher_.DropAttemptOf(id);
    if (keeper_) keeper_->OnWorkerFailed(id);
    members_.OnFailure(id, ToFailure(request.failure()));
  } else if (request.has_fault()) {
    members_.Dismiss(id, ToFailure(request.fault()));
  } else if (request.has_leave()) {
    members_.NoteLeaving(id);
  } else if (request.has_redo()) {
    OnRedo(id, request.redo());
  } else if (request.has_progress()) {
    OnCheckProgress(id, request.progress());
  } else if (request.has_done() && worker.state == WorkerInfo::State::kSettingUp) {
    worker.state = WorkerInfo::State::kReady;
    if (run_.phase == Phase::kGathering) run_.moved_at = run_.now;
  } else {
    dispatcher_.OnAnswer(id, request);
  }
  return Flush();
}

void Coordinator::OnRedo(MemberId id, const v1::Redo& redo) {
  const WorkerInfo& worker = members_.workers.at(id);
  if ((!worker.state_versions && !run_.updates_on_devices()) || redo.device() < 0 ||
      redo.device() >= std::ssize(worker.devices)) {
    return members_.Dismiss(id,
                            absl::OutOfRangeError("it asked to redo work that it wasn't given"));
  }
  const Attempt* attempt = dispatcher_.AttemptOf(id);
  if (attempt != nullptr && attempt->id() == redo.attempt()) dispatcher_.DropAttemptOf(id);
  if (redo.cause() == v1::Redo::CAUSE_UNFROZEN) return RestartToUnfreeze(id, redo);
  if (redo.cause() == v1::Redo::CAUSE_CHANGED_PARAMETER) {
    return RestartOnDevices(redo.message().substr(0, kMaxNameBytes));
  }
  if (redo.cause() == v1::Redo::CAUSE_EPOCH_SIZE) return OnEpochSize(redo.epoch());
  planner_.OnRedo(id, redo);
}

void Coordinator::OnEpochSize(const v1::EpochFacts& facts) {
  const absl::StatusOr<bool> is_news = run_.plan.Learn(facts);
  run_.StopOnError(is_news.status());
  if (!is_news.value_or(false)) return;
  dispatcher_.DropAll();
  // A resume with other data or batches may find that the epoch is over already.
  if (run_.plan.AdvanceTo(run_.steps)) run_.DecideOnEvaluation();
}

void Coordinator::RestartToUnfreeze(MemberId id, const v1::Redo& redo) {
  if (run_.stopping) return;
  std::set<std::string> frozen;
  for (const v1::TensorSpec& spec : run_.partition.schema().untrained()) {
    frozen.insert(spec.names(0));
  }
  const std::vector<std::string> names(redo.unfrozen().begin(), redo.unfrozen().end());
  if (names.empty() ||
      !std::ranges::all_of(names, [&](const auto& name) { return frozen.contains(name); })) {
    return members_.Dismiss(
        id, absl::OutOfRangeError("it unfroze a parameter that the model doesn't have"));
  }
  run_.unfrozen.insert(names.begin(), names.end());
  Restart("the task has unfrozen " + ListNames(names));
}

void Coordinator::RestartOnDevices(const std::string& changed_parameter) {
  if (run_.stopping || !run_.model || run_.updates_on_devices()) return;
  v1::Job job = run_.JobAsRun();
  job.set_changed_parameter(Printable(changed_parameter));
  const absl::StatusOr<UpdateSite> site =
      ChooseUpdateSite(job, *run_.model, policy_->AllowsUpdateOnDevices(), false);
  if (!site.ok()) return run_.StopOnError(site.status());
  run_.changed_parameter = job.changed_parameter();
  Restart(site->reason);
}

// What the shards hold is fixed for an incarnation, so a new one takes over from a checkpoint.
void Coordinator::Restart(const std::string& reason) {
  run_.out.Say(reason + ", so the job saves a checkpoint and restarts from it");
  checkpointer_.Demand();
  run_.RequestStop({.status = absl::UnavailableError(reason), .rejoin = true, .restart = true});
}

// Every device makes the same check, so the first to get somewhere speaks for all.
void Coordinator::OnCheckProgress(MemberId id, const v1::CheckProgress& progress) {
  members_.workers.at(id).has_built_task = true;
  if (dispatcher_.AttemptOf(id) == nullptr) return;
  run_.moved_at = run_.now;
  if (!progress.text().empty() && run_.out.IsNew(progress.text())) run_.out.Say(progress.text());
}

Commands Coordinator::OnShard(MemberId id, const v1::ServeRequest& request) {
  if (run_.phase >= Phase::kSaving) return {};
  if (request.has_leave() && members_.HoldsWeights(id)) {
    run_.RequestStop({absl::CancelledError(NameOf(id) + " was asked to stop"), /*rejoin=*/true});
  } else if (request.has_leave()) {
    run_.out.ToShard(id).mutable_rejoin()->set_reason("it holds nothing");
    members_.RemoveShard(id);
  } else if (!members_.shards.contains(id)) {
    if (request.has_hello() && !members_.spares.contains(id)) {
      members_.AddShard(id, request.hello());
    }
  } else if (request.has_failure()) {
    Terminate({WithContext(ToFailure(request.failure()), NameOf(id))});
  } else if (request.has_done() && members_.HoldsWeights(id)) {
    members_.shards.at(id).ready = true;
  } else if (request.has_held()) {
    checkpointer_.OnHeld(id, request.held().number());
  } else {
    dispatcher_.OnAnswer(id, request);
  }
  return Flush();
}

Commands Coordinator::OnDisconnect(MemberId id) {
  if (run_.phase == Phase::kEnded) return {};
  if (members_.workers.contains(id)) {
    if (!run_.stopping && run_.phase != Phase::kSaving) run_.out.Warn("lost " + NameOf(id));
    members_.RemoveWorker(id);
  } else if (run_.phase == Phase::kSaving) {
    // While the model is being saved, a lost shard shows there, if it matters.
    return {};
  } else if (members_.HoldsWeights(id)) {
    Terminate({absl::CancelledError("lost " + NameOf(id)), /*rejoin=*/true});
  } else {
    members_.RemoveShard(id);
  }
  return Flush();
}

Commands Coordinator::OnTick(absl::Duration now) {
  const bool is_first = std::exchange(run_.now, now) == absl::ZeroDuration();
  if (run_.phase == Phase::kEnded) return {};
  if (is_first && run_.phase == Phase::kGathering) members_.SayWhoIsMissing();
  if (run_.phase != Phase::kSaving) watchdog_.ReportStall();
  if (std::optional<Termination> ending = watchdog_.DropStuckMembers()) Terminate(*ending);
  return Flush();
}

Commands Coordinator::OnCheckpointEnded(const absl::Status& status) {
  if (run_.phase == Phase::kEnded || !keeper_) return {};
  checkpointer_.OnEnded(status);
  keeper_->OnCheckpointEnded(status);
  return Flush();
}

Commands Coordinator::OnDisk(const v1::WorkRequest& request) {
  if (run_.phase != Phase::kEnded && keeper_) keeper_->OnMessage(kDisk, request);
  return Flush();
}

Commands Coordinator::RequestModel() {
  if (run_.phase == Phase::kSaving && keeper_) keeper_->SendModel();
  return Flush();
}

Commands Coordinator::StopEarly(Termination termination) {
  if (run_.phase != Phase::kEnded) run_.RequestStop(std::move(termination));
  return Flush();
}

Commands Coordinator::End(Termination termination) {
  Terminate(std::move(termination));
  return Flush();
}

std::string Coordinator::NameOf(MemberId id) const {
  const bool is_member = members_.workers.contains(id) || members_.shards.contains(id);
  return is_member ? members_.NamesOf({id}) : "";
}

}  // namespace gradsum
