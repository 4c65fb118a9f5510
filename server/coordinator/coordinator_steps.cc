#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/consistency.h"
#include "common/layout/layout.h"
#include "common/layout/tensor_spec.h"
#include "common/step/state_changes.h"
#include "server/coordinator/coordinator.h"

namespace gradsum {
namespace {

using Kind = Attempt::Kind;

}  // namespace

void Coordinator::Advance() {
  if (phase_ < Phase::kSaving && attempt_ && attempt_->Complete()) {
    Attempt attempt = *std::move(attempt_);
    attempt_.reset();
    usual_time_[attempt.kind()] =
        (now_ - std::exchange(moved_at_, now_)) / std::max(attempt.basis().local_steps, 1);
    if (absl::Status status = FinishAttempt(attempt); !status.ok()) {
      WindDown({std::move(status)});
    }
  }
  if (phase_ >= Phase::kSaving) return;
  ReleaseLeavingWorkers();
  if (attempt_) return;

  DropStaleFlights();
  std::vector<MemberId> workers = roster_.ReadyWorkers();
  if (phase_ == Phase::kGathering) {
    if (!model_ && !winding_down_) ChooseModel();
    if (winding_down_) return Stop(*winding_down_);
    if (FinishWithoutMembers()) return;
    if (version_ == 0 && resume_ && roster_.ShardsReady()) return StartRestore(*resume_);
    if (version_ == 0 && !workers.empty()) return StartUpload(workers.front());
    if (!MayBegin(workers)) return;
    BeginTraining(workers);
  }
  const absl::Status skips = skipped_.Check();
  if (!skips.ok() && !skipped_.in_doubt()) WindDown({skips});
  const bool at_end = steps_ == plan_.total_steps() && !evaluation_due_;
  const bool finished = at_end && skips.ok() && !skipped_.in_doubt() && !skipped_.diverged();
  if (!TendCheckpoints(finished)) return;
  if (finished) return Finish();
  if (winding_down_) return Stop(*winding_down_);
  if (at_end || !skips.ok()) return TryWeights(workers);
  std::erase_if(workers, [&](MemberId id) { return roster_.workers.at(id).unanswered != 0; });
  if (IsAsync(job_) && !evaluation_due_) {
    StartFlights(std::move(workers));
    return ApplyOldestFlight();
  }
  if (workers.empty()) return;
  if (unscored_) return StartScoring(workers.front());
  if (evaluation_due_) return StartEvaluation(workers);
  StartStep(workers);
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
  int64_t parameters = Layout::Create(partition_)->size();
  for (const v1::Table& table : partition_.schema().tables()) {
    parameters += table.frozen() ? 0 : ElementCount(table.tensor());
  }
  Say(absl::StrCat("training ", Counted(parameters, "parameter"), " for ",
                   Counted(plan_.total_steps() - steps_, steps_ > 0 ? "more step" : "step"), " on ",
                   Counted(devices, "device"), " in ", Counted(std::ssize(workers), "worker"),
                   ", with ", Counted(options_.shards, "shard")));
  if (const int hosts = roster_.HostsOf(workers); hosts > options_.shards) {
    Say(absl::StrCat("note: ", hosts, " hosts share the links of ",
                     Counted(options_.shards, "shard"), ". If the network limits the step, this ",
                     "can be slower than all-reduce; run one shard for each worker"));
  }
  SayWhatIsGivenUp(std::ssize(workers));
  if (const int64_t groups = plan_.Batch(0).groups();
      groups > 0 && groups < devices && !IsAsync(job_)) {
    Warn(absl::StrCat("a batch has only ", Counted(groups, "group"),
                      ", so some devices will be idle; lower group_size to use them"));
  }
  const Bottleneck::Facts facts = {.shards = options_.shards,
                                   .lossy_wire = job_.wire() != v1::WIRE_UNSPECIFIED,
                                   .clips = job_.clip_grad_norm() > 0 && IsSync(job_),
                                   .local = IsLocal(job_)};
  commands_.emplace_back(TrainingBegins{plan_.total_steps(), plan_.total_epochs(), Position(),
                                        facts, model_.value_or(v1::Description())});
}

void Coordinator::Finish() {
  const bool is_saved = checkpoints_.saved_steps() == steps_;
  phase_ = Phase::kSaving;
  for (const auto& [id, worker] : roster_.workers) ToWorker(id).mutable_finishing();
  for (const auto* seats : {&roster_.shards, &roster_.spares}) {
    for (const auto& [id, shard] : *seats) ToShard(id).mutable_finishing();
  }
  if (CheckSharesAgree(eval_mode_changes_.changes(), partition_.schema()).ok()) {
    kept_.Commit(eval_mode_changes_);
  }
  commands_.emplace_back(SaveModel{version_, WorkerSetup(), kept_.Snapshot(), steps_, !is_saved});
}

Attempt Coordinator::Open(Kind kind, std::vector<Attempt::Share> shares, Attempt::Basis basis) {
  const bool changes_weights = kind != Kind::kEvaluate && kind != Kind::kScore;
  if (flights_.empty()) moved_at_ = now_;
  // Nothing says how long a first round takes, but it may well be minutes.
  const auto usual = usual_time_.find(kind);
  expected_time_ = usual != usual_time_.end() ? usual->second * std::max(basis.local_steps, 1)
                                              : absl::Seconds(basis.local_steps);
  stall_after_ = std::max(2 * options_.patience, 3 * expected_time_);
  return {++last_attempt_, kind, std::move(shares),
          roster_.FirstShards(changes_weights ? shards_in_use_ : 0), std::move(basis)};
}

void Coordinator::StartUpload(MemberId source) {
  attempt_ = Open(Kind::kUpload, {{.worker = source}}, {});
  kept_ = KeptStore(roster_.workers.at(source).description, last_attempt_);
  ToWorker(source).mutable_upload()->set_attempt(last_attempt_);
}

void Coordinator::StartScoring(MemberId worker) {
  attempt_ = Open(Kind::kScore, {{.worker = worker}}, {});
  for (const auto& some : predictions_) {
    commands_.emplace_back(TellWorker{.worker = worker, .shared = some});
  }
  ToWorker(worker).mutable_score()->set_attempt(last_attempt_);
}

}  // namespace gradsum
