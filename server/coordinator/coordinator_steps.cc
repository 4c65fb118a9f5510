#include <algorithm>
#include <cmath>
#include <utility>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/schedule.h"
#include "common/layout/layout.h"
#include "common/step/shares.h"
#include "server/coordinator/coordinator.h"

namespace gradsum {
namespace {

using Kind = Attempt::Kind;

// As torch.nn.utils.clip_grad_norm_.
double ClipScale(double max_norm, double norm) { return std::min(1.0, max_norm / (norm + 1e-6)); }

}  // namespace

void Coordinator::Advance() {
  if (phase_ < Phase::kSaving && attempt_ && attempt_->Complete()) {
    Attempt attempt = *std::move(attempt_);
    attempt_.reset();
    if (const absl::Status status = FinishAttempt(attempt); !status.ok()) Stop(status);
  }
  if (phase_ >= Phase::kSaving || attempt_) return;
  if (phase_ == Phase::kTraining && steps_ == plan_.total_steps() && !evaluation_due_) {
    if (skips_in_a_row_ > 0) {
      Warn(absl::StrCat("the job ends on ", Counted(skips_in_a_row_, "skipped step"),
                        ", so the model may have diverged"));
    }
    phase_ = Phase::kSaving;
    commands_.emplace_back(SaveModel{version_, WorkerSetup()});
    return;
  }
  const std::vector<MemberId> workers = roster_.ReadyWorkers();
  if (workers.empty()) return;
  if (version_ == 0) return StartUpload(workers.front());
  if (unscored_) return StartScoring(workers.front());
  if (phase_ == Phase::kGathering) {
    if (std::ssize(workers) < options_.min_workers) return;
    BeginTraining(workers);
  }
  StartAttempt(workers);
}

void Coordinator::BeginTraining(const std::vector<MemberId>& workers) {
  phase_ = Phase::kTraining;
  Say(absl::StrCat("training ", Counted(Layout::Create(partition_)->size(), "parameter"), " for ",
                   Counted(plan_.total_steps(), "step"), " on ",
                   Counted(roster_.DevicesOf(workers), "device"), " in ",
                   Counted(std::ssize(workers), "worker"), ", with ",
                   Counted(options_.shards, "shard")));
  if (const int hosts = roster_.HostsOf(workers); hosts > options_.shards) {
    Say(absl::StrCat("note: ", hosts, " hosts share the links of ",
                     Counted(options_.shards, "shard"), ". If the network limits the step, this ",
                     "can be slower than all-reduce; run one shard for each worker"));
  }
  if (const int64_t groups = plan_.Batch(0).groups();
      groups > 0 && groups < roster_.DevicesOf(workers)) {
    Warn(absl::StrCat("a batch has only ", Counted(groups, "group"),
                      ", so some devices will be idle; lower group_size to use them"));
  }
  commands_.emplace_back(TrainingBegins{plan_.total_steps(), plan_.total_epochs()});
}

void Coordinator::StartUpload(MemberId source) {
  attempt_.emplace(++last_attempt_, Kind::kUpload, std::vector{source}, shards_in_use_);
  kept_ = KeptStore(roster_.workers.at(source).description, last_attempt_);
  ToWorker(source).mutable_upload()->set_attempt(last_attempt_);
}

void Coordinator::StartScoring(MemberId worker) {
  attempt_.emplace(++last_attempt_, Kind::kScore, std::vector{worker}, shards_in_use_);
  for (const auto& [first, some] : predictions_) *ToWorker(worker).mutable_predictions() = some;
  ToWorker(worker).mutable_score()->set_attempt(last_attempt_);
}

void Coordinator::StartAttempt(const std::vector<MemberId>& workers) {
  const int devices = roster_.DevicesOf(workers);
  v1::Assignment assignment;
  assignment.set_attempt(++last_attempt_);
  assignment.set_base(version_);
  assignment.set_step(steps_);
  assignment.set_evaluate(evaluation_due_);
  v1::Range whole = plan_.Batch(steps_);
  v1::Range next = plan_.Batch(steps_ + 1);
  if (evaluation_due_) {
    next = std::exchange(whole, {});
    whole.set_end(evaluation_size_);
    whole = InGroups(whole, job_.group_size());
    // What a device takes in training is known to fit its memory.
    assignment.set_pass_size(SizeOf(ShareOf(plan_.Batch(0), devices, 0)));
  } else {
    assignment.set_lr_factor(ScheduleFactor(job_.schedule(), steps_, plan_.total_steps()));
    assignment.set_loss_scale(job_.precision() == v1::PRECISION_FP16 ? loss_scale_.value() : 1);
  }

  // Shares only shrink along the list, so the workers that sit out are at its end.
  std::vector<MemberId> busy;
  for (int first = 0; busy.size() < workers.size() && first < UnitsOf(whole);) {
    busy.push_back(workers[busy.size()]);
    first += roster_.workers.at(busy.back()).devices;
  }
  assignment.set_shares(static_cast<int>(busy.size()));
  int first_device = 0;
  for (const MemberId id : busy) {
    WorkerSeat& worker = roster_.workers.at(id);
    if (!worker.holdings) worker.holdings = kept_.HoldingsOf(worker.description);
    for (v1::KeptPiece& piece : kept_.CatchUp(*worker.holdings)) {
      *ToWorker(id).mutable_piece() = std::move(piece);
    }
    *assignment.mutable_range() = ShareOf(whole, devices, first_device, worker.devices);
    *assignment.mutable_next() = ShareOf(next, devices, first_device, worker.devices);
    *ToWorker(id).mutable_assignment() = assignment;
    assignment.set_rank(assignment.rank() + 1);
    first_device += worker.devices;
  }
  attempt_.emplace(last_attempt_, evaluation_due_ ? Kind::kEvaluate : Kind::kTrain, std::move(busy),
                   shards_in_use_);
}

void Coordinator::OnAnswer(MemberId worker, const v1::WorkRequest& request) {
  if (!attempt_ || !attempt_->Involves(worker)) return;
  Attempt& attempt = *attempt_;
  if (request.has_piece() && attempt.kind() == Kind::kUpload) {
    if (const absl::Status status = kept_.Append(request.piece()); !status.ok()) {
      Dismiss(worker, status);
    }
  } else if (request.has_exchange()) {
    const auto sum = attempt.Add(worker, request.exchange());
    if (!sum.ok()) return Stop(sum.status());
    if (const std::optional<v1::Exchange>& complete = *sum) {
      for (const MemberId id : attempt.workers()) *ToWorker(id).mutable_exchange() = *complete;
    }
  } else if (request.has_predictions()) {
    attempt.Add(request.predictions());
  } else if (request.has_report()) {
    if (request.report().redo() && request.report().attempt() == attempt.id()) {
      return DropAttempt();
    }
    if (const absl::Status status = attempt.Add(worker, request.report()); !status.ok()) {
      Stop(status);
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
  for (const MemberId id : attempt.workers()) {
    if (roster_.workers.contains(id)) ToWorker(id).mutable_drop()->set_attempt(attempt.id());
  }
  attempt_.reset();
}

}  // namespace gradsum
