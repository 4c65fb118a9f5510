#include <algorithm>
#include <cmath>
#include <utility>

#include "common/base/status.h"
#include "common/job/consistency.h"
#include "common/step/clipping.h"
#include "common/step/state_changes.h"
#include "server/coordinator/coordinator.h"

namespace gradsum {
namespace {

using Kind = Attempt::Kind;

// From the report of a step in which the devices had the samples that `share` names.
void NoteTimes(const Attempt::Share& share, const v1::Report& step,
               std::vector<DeviceSeat>& devices) {
  if (step.seconds_size() != std::ssize(devices) || step.samples() != share.end - share.begin) {
    return;
  }
  for (int i = 0; i < std::ssize(devices); ++i) {
    // Only a device that finishes early can load ahead, which must not make it seem faster still.
    const v1::DeviceSeconds& own = step.seconds(i);
    devices[i].NoteTime(share.device_samples[i], own.data_ahead() + own.data() + own.compute());
    if (i < step.memory_size()) devices[i].memory = step.memory(i);
  }
}

}  // namespace

void Coordinator::OnAnswer(MemberId worker, const v1::WorkRequest& request) {
  Attempt* const own = AttemptOf(worker);
  if (own == nullptr) return;
  Attempt& attempt = *own;
  const bool uploading = attempt.kind() == Kind::kUpload;
  absl::Status fits = attempt.Check(worker, request);
  fits.Update(kept_.Check(request.report()));
  if (uploading && request.has_piece()) fits.Update(kept_.Append(request.piece()));
  if (uploading && request.report().attempt() == attempt.id() && !kept_.Whole()) {
    fits.Update(absl::DataLossError("its upload of the model was incomplete"));
  }
  if (!fits.ok()) return Dismiss(worker, fits);

  if (request.has_exchange()) {
    const auto sum = attempt.Add(worker, request.exchange());
    if (!sum.ok()) return WindDown({sum.status()});
    if (const std::optional<v1::Exchange>& complete = *sum) {
      for (const Attempt::Share& share : attempt.shares()) {
        *ToWorker(share.worker).mutable_exchange() = *complete;
      }
    }
  } else if (request.has_predictions()) {
    attempt.Add(request.predictions());
  } else if (request.has_report()) {
    if (absl::Status status = attempt.Add(worker, request.report()); !status.ok()) {
      WindDown({std::move(status)});
    }
  }
}

void Coordinator::OnAnswer(MemberId shard, const v1::ServeRequest& request) {
  if (request.has_summed() && IsAsync(job_)) {
    for (auto& [worker, flight] : flights_) flight.Add(shard, request.summed());
    return;
  }
  if (!attempt_) return;
  Attempt& attempt = *attempt_;
  if (request.has_updated()) attempt.Add(shard, request.updated());
  if (!request.has_summed()) return;
  const std::optional<double> norm = attempt.Add(shard, request.summed());
  if (!norm || !std::isfinite(*norm)) return;
  for (const auto& [id, seat] : roster_.shards) {
    v1::Clip& clip = *ToShard(id).mutable_clip();
    clip.set_attempt(attempt.id());
    clip.set_scale(ClipScale(job_.clip_grad_norm(), *norm));
  }
}

Attempt* Coordinator::AttemptOf(MemberId worker) {
  if (const auto flight = flights_.find(worker); flight != flights_.end()) return &flight->second;
  return attempt_ && attempt_->Involves(worker) ? &*attempt_ : nullptr;
}

void Coordinator::DropAttemptOf(MemberId worker) {
  if (flights_.contains(worker)) return DropFlight(worker);
  if (AttemptOf(worker) != nullptr) DropAttempt();
}

void Coordinator::DropAttempt() {
  if (!attempt_) return;
  const Attempt& attempt = *attempt_;
  for (const Attempt::Share& share : attempt.shares()) {
    if (!roster_.workers.contains(share.worker)) continue;
    ToWorker(share.worker).mutable_drop()->set_attempt(attempt.id());
  }
  for (const auto& [id, shard] : roster_.shards) {
    ToShard(id).mutable_drop()->set_attempt(attempt.id());
  }
  attempt_.reset();
}

absl::Status Coordinator::FinishAttempt(Attempt& attempt) {
  if (attempt.kind() == Kind::kUpload || attempt.kind() == Kind::kRestore) {
    version_ = attempt.id();
    return absl::OkStatus();
  }
  GRADSUM_ASSIGN_OR_RETURN(const v1::Report report, attempt.TotalReport());
  if (attempt.kind() == Kind::kTrain) return FinishStep(attempt, report);
  if (attempt.kind() == Kind::kEvaluate) eval_mode_changes_ = report;
  if (attempt.kind() == Kind::kScore) kept_.Commit(report);
  Record record = ToRecord(report);
  record.evaluation = true;
  record.step = steps_;
  record.epoch = plan_.EpochOfLast(steps_);
  record.workers = static_cast<int>(attempt.shares().size());
  record.member = attempt.shares().front().worker;
  return FinishEvaluation(attempt, std::move(record));
}

absl::Status Coordinator::FinishEvaluation(Attempt& attempt, Record record) {
  predictions_.clear();
  int64_t predicted = 0;
  for (auto& [first, some] : attempt.TakePredictions()) {
    predicted += some.values_size();
    const auto message = std::make_shared<v1::WorkResponse>();
    *message->mutable_predictions() = std::move(some);
    predictions_.push_back(message);
  }
  if (unscored_) {
    for (const auto& [name, value] : record.metrics) unscored_->metrics[name] = value;
    record = *unscored_;
    unscored_.reset();
  }
  if (predictions_.empty()) {
    GRADSUM_RETURN_IF_ERROR(checkpoints_.NoteEvaluation(record));
    commands_.emplace_back(std::move(record));
    evaluation_due_ = false;
    return absl::OkStatus();
  }
  if (predicted != evaluation_size_) {
    return BadInput("the task's step gave predictions for ", predicted, " of the ",
                    evaluation_size_, " evaluation samples; give one for each");
  }
  unscored_ = std::move(record);
  return absl::OkStatus();
}

absl::Status Coordinator::FinishStep(const Attempt& attempt, const v1::Report& report) {
  // With the step still to do, its batch is given out again.
  if (IsSync(job_) && plan_.IsFull(attempt.basis().batch) && !count_guess_.Check(report)) {
    return absl::OkStatus();
  }
  GRADSUM_ASSIGN_OR_RETURN(std::vector<Record> records, attempt.Records());
  // In a round, a worker skips such steps and scales its loss by itself.
  const bool loss_is_finite = IsLocal(job_) || std::isfinite(records[0].loss);
  const bool commits = loss_is_finite && std::isfinite(attempt.GradientNorm());
  if (job_.precision() == v1::PRECISION_FP16 && !IsLocal(job_)) {
    records[0].loss_scale = attempt.basis().loss_scale;
    // Another flight's overflow may have lowered the scale since.
    if (!commits && loss_is_finite &&
        (loss_scale_.value() < attempt.basis().loss_scale || loss_scale_.Shrink())) {
      return absl::OkStatus();
    }
    if (commits) loss_scale_.NoteGoodStep();
  }
  if (IsSync(job_) && attempt.basis().batch < steps_) {
    skipped_.NoteTrial(commits);
    return absl::OkStatus();
  }
  // In local mode the workers' weights differ, and so may what follows from them.
  if (commits && !IsLocal(job_)) {
    GRADSUM_RETURN_IF_ERROR(CheckSharesAgree(report.changes(), partition_.schema()));
  }
  if (IsAsync(job_)) {
    records[0].batch = attempt.basis().batch + 1;
    records[0].staleness = steps_ - attempt.basis().steps;
  }
  Rebalance(attempt);
  int64_t batch = attempt.basis().batch;
  for (Record& record : records) {
    record.skipped = !commits || !std::isfinite(record.loss) || !std::isfinite(record.grad_norm);
    batches_.NoteDone(batch++);
    LogStep(std::move(record));
  }
  evaluation_due_ = evaluation_size_ > 0 && plan_.EvaluatesAfter(steps_);
  if (commits) {
    kept_.Commit(report, attempt.basis().kept);
    version_ = attempt.id();
    for (const Attempt::Share& share : attempt.shares()) {
      roster_.workers.at(share.worker).last_counted = attempt.first_id();
    }
    ExplainOnce(report);
  }
  return absl::OkStatus();
}

void Coordinator::LogStep(Record record) {
  record.step = ++steps_;
  record.epoch = plan_.EpochOfLast(steps_);
  record.lr *= job_.optimizer().defaults().lr();
  skipped_.Note(record);
  commands_.emplace_back(std::move(record));
  if (skipped_.in_a_row() == 1) Warn(absl::StrCat("skipped step ", steps_, ": ", skipped_.cause()));
}

void Coordinator::Rebalance(const Attempt& attempt) {
  for (auto& [id, worker] : roster_.workers) {
    if (flights_.contains(id)) continue;
    for (DeviceSeat& device : worker.devices) device.share = 0;
  }
  std::vector<MemberId> workers;
  for (const Attempt::Share& share : attempt.shares()) {
    workers.push_back(share.worker);
    std::vector<DeviceSeat>& devices = roster_.workers.at(share.worker).devices;
    if (!share.report) continue;
    NoteTimes(share, *share.report, devices);
    for (const v1::Report& step : share.report->local_steps()) NoteTimes(share, step, devices);
  }
  most_devices_ = std::max(most_devices_, roster_.DevicesOf(workers).size());
  if (!job_.deterministic()) {
    Sharing(roster_.DevicesOf(workers), one_pass_).Rebalance(plan_.Batch(0));
  }
}

}  // namespace gradsum
