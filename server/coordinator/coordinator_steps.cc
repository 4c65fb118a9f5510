#include <algorithm>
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

}  // namespace

void Coordinator::Advance() {
  if (phase_ < Phase::kSaving && attempt_ && attempt_->Complete()) {
    Attempt attempt = *std::move(attempt_);
    attempt_.reset();
    usual_time_[attempt.kind()] = now_ - std::exchange(moved_at_, now_);
    if (absl::Status status = FinishAttempt(attempt); !status.ok()) {
      WindDown({std::move(status)});
    }
  }
  if (phase_ >= Phase::kSaving) return;
  ReleaseLeavingWorkers();
  if (attempt_) return;

  const std::vector<MemberId> workers = roster_.ReadyWorkers();
  if (phase_ == Phase::kGathering) {
    if (winding_down_) return Stop(*winding_down_);
    if (FinishWithoutMembers()) return;
    if (version_ == 0 && resume_ && roster_.ShardsReady()) return StartRestore(*resume_);
    if (version_ == 0 && !workers.empty()) return StartUpload(workers.front());
    if (!MayBegin(workers)) return;
    BeginTraining(workers);
  }
  const bool done = steps_ == plan_.total_steps() && !evaluation_due_;
  if (!TendCheckpoints(done || winding_down_.has_value())) return;
  const bool diverged = winding_down_ && skips_in_a_row_ >= kMaxSkips;
  if (done && !diverged) return Finish();
  if (winding_down_) return Stop(*winding_down_);
  if (workers.empty()) return;
  if (unscored_) return StartScoring(workers.front());
  StartAttempt(workers);
}

bool Coordinator::MayBegin(const std::vector<MemberId>& workers) {
  if (workers.empty()) return false;
  // Some may have been lost since the start. But the same bits need the same layout.
  const bool fewer_will_do = resumes_at_end_ || (restarted_ && !job_.deterministic());
  return std::ssize(workers) >= options_.min_workers ||
         (fewer_will_do && now_ - moved_at_ >= options_.patience);
}

void Coordinator::BeginTraining(const std::vector<MemberId>& workers) {
  phase_ = Phase::kTraining;
  checkpoints_.StartTimer(now_);
  const int64_t devices = std::ssize(roster_.DevicesOf(workers));
  Say(absl::StrCat("training ", Counted(Layout::Create(partition_)->size(), "parameter"), " for ",
                   Counted(plan_.total_steps() - steps_, steps_ > 0 ? "more step" : "step"), " on ",
                   Counted(devices, "device"), " in ", Counted(std::ssize(workers), "worker"),
                   ", with ", Counted(options_.shards, "shard")));
  if (const int hosts = roster_.HostsOf(workers); hosts > options_.shards) {
    Say(absl::StrCat("note: ", hosts, " hosts share the links of ",
                     Counted(options_.shards, "shard"), ". If the network limits the step, this ",
                     "can be slower than all-reduce; run one shard for each worker"));
  }
  if (job_.wire() != v1::WIRE_UNSPECIFIED) {
    Say("note: the job's wire format rounds gradients and weights, so the result is close to one "
        "device's, but not equal to it");
  }
  if (const int64_t groups = plan_.Batch(0).groups(); groups > 0 && groups < devices) {
    Warn(absl::StrCat("a batch has only ", Counted(groups, "group"),
                      ", so some devices will be idle; lower group_size to use them"));
  }
  const Bottleneck::Facts facts = {.shards = options_.shards,
                                   .lossy_wire = job_.wire() != v1::WIRE_UNSPECIFIED,
                                   .clips = job_.clip_grad_norm() > 0};
  commands_.emplace_back(
      TrainingBegins{plan_.total_steps(), plan_.total_epochs(), Position(), facts});
}

void Coordinator::Finish() {
  if (skips_in_a_row_ > 0) {
    Warn(absl::StrCat("the job ends on ", Counted(skips_in_a_row_, "skipped step"),
                      ", so the model may have diverged"));
  }
  phase_ = Phase::kSaving;
  for (const auto& [id, worker] : roster_.workers) ToWorker(id).mutable_finishing();
  for (const auto* seats : {&roster_.shards, &roster_.spares}) {
    for (const auto& [id, shard] : *seats) ToShard(id).mutable_finishing();
  }
  commands_.emplace_back(SaveModel{version_, WorkerSetup(), kept_.Snapshot()});
}

void Coordinator::Open(Kind kind, std::vector<Attempt::Share> shares) {
  const bool changes_weights = kind != Kind::kEvaluate && kind != Kind::kScore;
  attempt_.emplace(++last_attempt_, kind, std::move(shares),
                   roster_.FirstShards(changes_weights ? shards_in_use_ : 0));
  moved_at_ = now_;
  stall_after_ = std::max(2 * options_.patience, 3 * usual_time_[kind]);
}

void Coordinator::StartUpload(MemberId source) {
  Open(Kind::kUpload, {{.worker = source}});
  kept_ = KeptStore(roster_.workers.at(source).description, last_attempt_);
  ToWorker(source).mutable_upload()->set_attempt(last_attempt_);
}

void Coordinator::StartScoring(MemberId worker) {
  Open(Kind::kScore, {{.worker = worker}});
  for (const auto& [first, some] : predictions_) *ToWorker(worker).mutable_predictions() = some;
  ToWorker(worker).mutable_score()->set_attempt(last_attempt_);
}

void Coordinator::StartAttempt(const std::vector<MemberId>& workers) {
  const Sharing sharing(roster_.DevicesOf(workers), one_pass_);
  const v1::Range batch = plan_.Batch(steps_);
  v1::Assignment assignment;
  assignment.set_attempt(last_attempt_ + 1);
  assignment.set_base(version_);
  assignment.set_step(steps_);
  assignment.set_evaluate(evaluation_due_);
  std::vector<v1::DeviceShare> devices;
  if (evaluation_due_) {
    v1::Range set;
    set.set_end(evaluation_size_);
    devices =
        sharing.ForEvaluation(InGroups(set, job_.group_size()), batch, SizeOf(plan_.Batch(0)));
  } else {
    if (SizeOf(batch) > sharing.Capacity()) return OnTooLittleMemory(sharing.Capacity());
    devices = sharing.ForStep(batch, plan_.Batch(steps_ + 1));
    if (plan_.IsFull(steps_)) count_guess_.AddTo(assignment);
    assignment.set_lr_factor(ScheduleFactor(job_.schedule(), steps_, plan_.total_steps()));
    assignment.set_loss_scale(job_.precision() == v1::PRECISION_FP16 ? loss_scale_.value() : 1);
  }

  // The devices without samples, and so the workers that sit out, are at the end.
  std::vector<Attempt::Share> shares;
  for (auto device = devices.begin(); device != devices.end() && SizeOf(device->range()) > 0;) {
    Attempt::Share share = {.worker = workers[shares.size()], .begin = device->range().begin()};
    for (size_t left = roster_.workers.at(share.worker).devices.size(); left > 0;
         --left, ++device) {
      share.end = device->range().end();
      share.device_samples.push_back(SizeOf(device->range()));
    }
    shares.push_back(std::move(share));
  }
  assignment.set_shares(static_cast<int>(shares.size()));
  auto first = devices.begin();
  for (const Attempt::Share& share : shares) {
    WorkerSeat& worker = roster_.workers.at(share.worker);
    if (!worker.holdings) worker.holdings = kept_.HoldingsOf(worker.description);
    for (v1::KeptPiece& piece : kept_.CatchUp(*worker.holdings)) {
      *ToWorker(share.worker).mutable_piece() = std::move(piece);
    }
    assignment.mutable_devices()->Assign(first, first + std::ssize(worker.devices));
    first += std::ssize(worker.devices);
    *ToWorker(share.worker).mutable_assignment() = assignment;
    assignment.set_rank(assignment.rank() + 1);
  }
  Open(evaluation_due_ ? Kind::kEvaluate : Kind::kTrain, std::move(shares));
  if (attempt_ && !assignment.assumed_counts().empty()) attempt_->NoteCountsAssumed();
}

void Coordinator::OnTooLittleMemory(int64_t capacity) {
  const std::string problem = absl::StrCat(
      "the devices hold at most ", capacity, " of the batch's ", SizeOf(plan_.Batch(steps_)),
      " samples, and BatchNorm over the whole batch allows one pass per device. Set group_size in "
      "the job, lower batch_size, or add devices");
  const std::vector<MemberId> workers = roster_.ReadyWorkers();
  const bool some_are_missing =
      roster_.DevicesOf(workers).size() < most_devices_ || (restarted_ && most_devices_ == 0);
  if (workers.size() < roster_.workers.size() || (some_are_missing && options_.others_may_join)) {
    return WarnOnce("waiting for more workers: " + problem);
  }
  WindDown({absl::ResourceExhaustedError(problem)});
  Advance();
}

}  // namespace gradsum
