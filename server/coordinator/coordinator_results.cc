#include <algorithm>
#include <cmath>
#include <utility>

#include "common/base/status.h"
#include "server/coordinator/coordinator.h"

namespace gradsum {
namespace {

using Kind = Attempt::Kind;

// As torch.nn.utils.clip_grad_norm_.
double ClipScale(double max_norm, double norm) { return std::min(1.0, max_norm / (norm + 1e-6)); }

std::string WhatIsNotFinite(const Record& record) {
  for (const auto& [name, value] : record.losses) {
    if (!std::isfinite(value)) return absl::StrCat("loss \"", name, "\" is ", value);
  }
  return absl::StrCat("the gradient's norm is ", record.grad_norm);
}

}  // namespace

void Coordinator::OnAnswer(MemberId worker, const v1::WorkRequest& request) {
  if (!attempt_ || !attempt_->Involves(worker)) return;
  Attempt& attempt = *attempt_;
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
  Record record = ToRecord(report);
  record.evaluation = attempt.kind() != Kind::kTrain;
  record.step = record.evaluation ? steps_ : steps_ + 1;
  record.epoch = plan_.Batch(record.step - 1).epoch() + 1;
  record.workers = static_cast<int>(attempt.shares().size());
  return record.evaluation ? FinishEvaluation(attempt, std::move(record))
                           : FinishStep(attempt, report, std::move(record));
}

absl::Status Coordinator::FinishEvaluation(Attempt& attempt, Record record) {
  predictions_ = attempt.TakePredictions();
  if (unscored_) {
    for (const auto& [name, value] : record.metrics) unscored_->metrics[name] = value;
    record = *unscored_;
    unscored_.reset();
  }
  if (predictions_.empty()) {
    if (const absl::Status status = checkpoints_.NoteEvaluation(record); !status.ok()) {
      WarnOnce(std::string(status.message()));
    }
    commands_.emplace_back(std::move(record));
    evaluation_due_ = false;
    return absl::OkStatus();
  }
  int64_t predicted = 0;
  for (const auto& [first, some] : predictions_) predicted += some.values_size();
  if (predicted != evaluation_size_) {
    return BadInput("the task's step gave predictions for ", predicted, " of the ",
                    evaluation_size_, " evaluation samples; give one for each");
  }
  unscored_ = std::move(record);
  return absl::OkStatus();
}

absl::Status Coordinator::FinishStep(const Attempt& attempt, const v1::Report& report,
                                     Record record) {
  // With the step still to do, the next attempt is at the same batch.
  if (plan_.IsFull(steps_) && !count_guess_.Check(report)) return absl::OkStatus();
  record.lr = job_.optimizer().defaults().lr() * report.lr_factor();
  record.grad_norm = attempt.GradientNorm();
  record.seconds = attempt.Seconds();
  record.bytes_sent = attempt.BytesSent();
  record.exchanges = report.exchanges();
  record.skipped = !std::isfinite(record.loss) || !std::isfinite(record.grad_norm);
  if (job_.precision() == v1::PRECISION_FP16) {
    record.loss_scale = loss_scale_.value();
    if (record.skipped && std::isfinite(record.loss) && loss_scale_.Shrink()) {
      return absl::OkStatus();
    }
    if (!record.skipped) loss_scale_.NoteGoodStep();
  }
  ++steps_;
  Rebalance(attempt);
  evaluation_due_ = evaluation_size_ > 0 && plan_.EvaluatesAfter(steps_);
  commands_.emplace_back(record);
  if (record.skipped) {
    if (++skips_in_a_row_ == 1) {
      Warn(absl::StrCat("skipped step ", steps_, ": ", WhatIsNotFinite(record)));
    }
    if (skips_in_a_row_ < kMaxSkips) return absl::OkStatus();
    return absl::AbortedError(absl::StrCat(
        kMaxSkips, " steps in a row were not finite. In step ", steps_, ", ",
        WhatIsNotFinite(record), ". Try a lower lr or clip_grad_norm, and check the data"));
  }

  kept_.Commit(report);
  version_ = attempt.id();
  skips_in_a_row_ = 0;
  ExplainOnce(report);
  return absl::OkStatus();
}

void Coordinator::Rebalance(const Attempt& attempt) {
  for (auto& [id, worker] : roster_.workers) {
    for (DeviceSeat& device : worker.devices) device.share = 0;
  }
  std::vector<MemberId> workers;
  for (const Attempt::Share& share : attempt.shares()) {
    workers.push_back(share.worker);
    std::vector<DeviceSeat>& devices = roster_.workers.at(share.worker).devices;
    if (!share.report) continue;
    const auto& seconds = share.report->seconds();
    if (seconds.size() != std::ssize(devices)) continue;
    for (int i = 0; i < std::ssize(devices); ++i) {
      // Only a device that finishes early can load ahead, which must not make it seem faster still.
      const v1::DeviceSeconds& own = seconds[i];
      devices[i].NoteTime(share.device_samples[i], own.data_ahead() + own.data() + own.compute());
      if (i < share.report->memory_size()) devices[i].memory = share.report->memory(i);
    }
  }
  most_devices_ = std::max(most_devices_, roster_.DevicesOf(workers).size());
  if (!job_.deterministic()) {
    Sharing(roster_.DevicesOf(workers), one_pass_).Rebalance(plan_.Batch(0));
  }
}

}  // namespace gradsum
