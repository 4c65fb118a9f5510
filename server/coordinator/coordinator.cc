#include "server/coordinator/coordinator.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/step/limits.h"

namespace gradsum {

Coordinator::Coordinator(v1::Job job, Options options, std::optional<StoredCheckpoint> resume)
    : job_(std::move(job)),
      options_(std::move(options)),
      resume_(std::move(resume)),
      stall_after_(2 * options_.patience),
      restarted_(options_.restarted),
      skipped_(job_.max_skipped(), resume_ ? resume_->checkpoint.position() : v1::Position()),
      checkpoints_(job_.checkpoint(), resume_ ? resume_->checkpoint.position() : v1::Position()) {
  if (!resume_) return;
  const v1::Position& position = resume_->checkpoint.position();
  unfrozen_.insert(resume_->checkpoint.job().unfrozen().begin(),
                   resume_->checkpoint.job().unfrozen().end());
  if (!options_.identity.allowed_changes.empty()) skipped_.ForgiveIfTooMany();
  steps_ = position.steps();
  batches_ = BatchLedger(position);
  evaluation_due_ = position.evaluation_due();
  loss_scale_ = LossScale(position.loss_scale());
  const v1::Description& model = resume_->checkpoint.model();
  const absl::StatusOr<Plan> plan = Plan::Resume(job_, model.train().size(), resume_->checkpoint);
  const absl::StatusOr<Plan> earlier = Plan::Of(resume_->checkpoint);
  if (!plan.ok() || !earlier.ok() || steps_ != plan->total_steps()) return;
  // The job may have been shortened to end here.
  if (model.eval().size() > 0 && !earlier->EvaluatesAfter(steps_)) evaluation_due_ = true;
  resumes_at_end_ =
      !evaluation_due_ && skipped_.in_a_row() == 0 && options_.identity.allowed_changes.empty();
}

Commands Coordinator::OnWorker(MemberId worker, const v1::WorkRequest& request) {
  if (phase_ >= Phase::kSaving) return {};
  const auto seat = roster_.workers.find(worker);
  if (seat != roster_.workers.end()) seat->second.active_at = now_;
  if (seat != roster_.workers.end() &&
      seat->second.unanswered == std::max(request.report().attempt(), request.redo().attempt())) {
    seat->second.unanswered = 0;
  }
  if (seat == roster_.workers.end()) {
    if (request.has_hello()) Welcome(worker, request.hello());
  } else if (const absl::Status status = CheckLimits(request); !status.ok()) {
    Dismiss(worker, status);
  } else if (request.has_loaded()) {
    Admit(worker, request.loaded());
  } else if (request.has_failure()) {
    OnWorkerFailure(worker, ToFailure(request.failure()));
  } else if (request.has_trouble()) {
    Dismiss(worker, ToFailure(request.trouble()));
  } else if (request.has_leave()) {
    seat->second.leaving = anyone_leaving_ = true;
  } else if (request.has_redo()) {
    OnRedo(worker, request.redo());
  } else if (request.has_progress()) {
    OnCheckProgress(worker, request.progress());
  } else if (request.has_done() && seat->second.state == WorkerSeat::State::kSettingUp) {
    seat->second.state = WorkerSeat::State::kReady;
    if (phase_ == Phase::kGathering) moved_at_ = now_;
  } else {
    OnAnswer(worker, request);
  }
  return Flush();
}

Commands Coordinator::OnShard(MemberId shard, const v1::ServeRequest& request) {
  if (phase_ >= Phase::kSaving) return {};
  const auto seat = roster_.shards.find(shard);
  if (request.has_leave()) {
    OnShardLeaving(shard);
  } else if (seat == roster_.shards.end()) {
    if (request.has_hello() && !roster_.spares.contains(shard)) Welcome(shard, request.hello());
  } else if (request.has_failure()) {
    Stop({WithContext(ToFailure(request.failure()), seat->second.name)});
  } else if (request.has_done() && shards_set_up_) {
    seat->second.ready = true;
    SetUpWorkers();
  } else if (request.has_held()) {
    OnHeld(shard, request.held().number());
  } else {
    OnAnswer(shard, request);
  }
  return Flush();
}

Commands Coordinator::OnDisconnect(MemberId member) {
  // While the model is being saved, a lost shard shows there, if it matters.
  if (phase_ >= Phase::kSaving) return {};
  if (roster_.workers.contains(member)) {
    if (!winding_down_) Warn(absl::StrCat("lost ", roster_.workers.at(member).name));
    RemoveWorker(member);
  } else {
    RemoveShard(member);
  }
  return Flush();
}

Commands Coordinator::OnTick(absl::Duration now) {
  if (std::exchange(now_, now) == absl::ZeroDuration() && phase_ == Phase::kGathering) {
    SayWhoIsMissing();
  }
  if (phase_ < Phase::kSaving) {
    ReportStall();
    DropStuckMembers();
  }
  return Flush();
}

Commands Coordinator::StopEarly(Parting parting) {
  WindDown(std::move(parting));
  return Flush();
}

Commands Coordinator::End(Parting parting) {
  Stop(std::move(parting));
  return Flush();
}

std::string Coordinator::NameOf(MemberId member) const {
  const bool seated = roster_.workers.contains(member) || roster_.shards.contains(member);
  return seated ? roster_.NamesOf({member}) : "";
}

v1::WorkResponse& Coordinator::ToWorker(MemberId id) {
  roster_.workers.at(id).active_at = now_;
  return std::get<TellWorker>(commands_.emplace_back(TellWorker{id})).message;
}

v1::ServeResponse& Coordinator::ToShard(MemberId id) {
  return std::get<TellShard>(commands_.emplace_back(TellShard{id})).message;
}

void Coordinator::WindDown(Parting parting) {
  // A reason to end for good outranks one to start over.
  if (winding_down_ && (parting.rejoin || !winding_down_->rejoin)) return;
  winding_down_ = std::move(parting);
  DropAttempt();
  while (!flights_.empty()) DropFlight(flights_.begin()->first);
}

void Coordinator::Stop(Parting parting) {
  if (std::exchange(phase_, Phase::kEnded) == Phase::kEnded) return;
  if (winding_down_ && !winding_down_->rejoin && parting.rejoin) parting = *winding_down_;
  if (parting.restart && checkpoints_.last_failed()) {
    parting = {absl::InternalError("the job can't train more parameters without a checkpoint")};
  }
  if (absl::IsCancelled(parting.status)) {
    const int64_t saved = checkpoints_.saved_steps();
    parting.status = absl::CancelledError(
        absl::StrCat(parting.status.message(), "; ",
                     saved > 0 ? absl::StrCat("the job resumes from its checkpoint at step ", saved)
                               : "the job has no checkpoint, so it starts over"));
  }
  finished_ = parting.status.ok();
  commands_.emplace_back(std::move(parting));
}

Commands Coordinator::Flush() {
  Advance();
  return std::exchange(commands_, {});
}

}  // namespace gradsum
