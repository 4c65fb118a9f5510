#include <algorithm>

#include <absl/strings/str_join.h>

#include "common/base/text.h"
#include "common/job/consistency.h"
#include "server/coordinator/coordinator.h"

namespace gradsum {
namespace {

// Bounds what a member that keeps inventing names can make the coordinator remember.
constexpr size_t kMostSaidOnce = 1000;

}  // namespace

std::string Coordinator::WhoIsMissing() const {
  const int64_t shards = options_.shards - std::ssize(roster_.shards);
  const int64_t workers =
      (phase_ == Phase::kGathering ? options_.min_workers : 1) - std::ssize(roster_.workers);
  std::vector<std::string> awaited;
  // The server's own shard is never long in coming.
  if (shards > 0 && !roster_.shards.empty()) awaited.push_back(Counted(shards, "more shard"));
  if (workers > 0) {
    awaited.push_back(Counted(workers, roster_.workers.empty() ? "worker" : "more worker"));
  }
  return absl::StrJoin(awaited, " and ");
}

void Coordinator::SayWhoIsMissing() {
  // Until the first tick, the server itself is still starting.
  if (winding_down_ || now_ == absl::ZeroDuration()) return;
  if (const std::string missing = WhoIsMissing(); !missing.empty()) Say("waiting for " + missing);
}

void Coordinator::ReportStall() {
  const absl::Duration waited = now_ - moved_at_;
  if (waited < stall_after_) return;
  const std::string holdup = Holdup();
  if (holdup.empty()) {
    if (phase_ == Phase::kTraining || (model_ && roster_.ReadyWorkers().empty())) moved_at_ = now_;
    return;
  }
  stall_after_ = 2 * waited;
  Warn(absl::StrCat("no progress for ", absl::FormatDuration(absl::Trunc(waited, absl::Seconds(1))),
                    " after step ", steps_, ": waiting for ", holdup));
}

// Empty if the job only lacks members, which SayWhoIsMissing has said.
std::string Coordinator::Holdup() const {
  const auto oldest =
      std::ranges::min_element(flights_, {}, [](const auto& one) { return one.second.id(); });
  if (attempt_ || (oldest != flights_.end() && !oldest->second.Arrived())) {
    const Attempt::Awaited awaited = (attempt_ ? *attempt_ : oldest->second).WhoIsAwaited();
    return absl::StrCat(roster_.NamesOf(awaited.members), " ", awaited.phase);
  }
  if (checkpoint_) {
    const std::set<MemberId>& unheld = checkpoint_->unheld;
    return unheld.empty() ? "a checkpoint to be written"
                          : roster_.NamesOf({unheld.begin(), unheld.end()}) + " in a checkpoint";
  }
  for (const auto& [state, phase] :
       {std::pair(WorkerSeat::State::kLoading, " in loading the task"),
        std::pair(WorkerSeat::State::kSettingUp, " in connecting to its devices and the shards")}) {
    std::vector<MemberId> workers;
    for (const auto& [id, worker] : roster_.workers) {
      if (worker.state == state) workers.push_back(id);
    }
    if (!workers.empty()) return roster_.NamesOf(workers) + phase;
  }
  for (const auto& [id, worker] : roster_.workers) {
    if (worker.unanswered != 0) return worker.name + " in a batch that is no longer needed";
  }
  return "";
}

void Coordinator::SayWhatIsGivenUp(int64_t workers) {
  if (job_.wire() != v1::WIRE_UNSPECIFIED) {
    Say("note: the job's wire format rounds gradients and weights, so the result is close to one "
        "device's, but not equal to it");
  }
  if (IsLocal(job_)) {
    Say(absl::StrCat("note: local mode gives up the one-device result: each worker takes up to ",
                     Counted(job_.consistency().steps(), "step"), " by itself"));
  }
  const int64_t most = job_.consistency().max_staleness();
  if (most > 0) {
    Say(absl::StrCat("note: async mode gives up the one-device result: a gradient may be up to ",
                     Counted(most, "step"), " old"));
  }
  if (IsAsync(job_) && workers > most + 1) {
    Warn(absl::StrCat("with max_staleness ", most, ", only ", most + 1, " of the ", workers,
                      " workers can compute at a time"));
  }
}

void Coordinator::ExplainOnce(const v1::Report& report) {
  if (report.exchanges() > 0 && said_.insert("exchanges").second) {
    Say(absl::StrCat("BatchNorm uses the whole batch's statistics, which takes ",
                     report.exchanges(), " exchanges a step. With group_size it would take none"));
  }
  if (report.ran_uncompiled() && said_.insert("uncompiled").second) {
    Say("note: torch.compile is off in training, as compiled BatchNorm can't use the whole batch's "
        "statistics; to keep it on, set group_size in the job");
  }
}

// Every device makes the same check, so the first to get somewhere speaks for all.
void Coordinator::OnCheckProgress(MemberId worker, const v1::CheckProgress& progress) {
  roster_.workers.at(worker).has_built_task = true;
  if (AttemptOf(worker) == nullptr) return;
  moved_at_ = now_;
  if (!progress.text().empty() && said_.size() < kMostSaidOnce &&
      said_.insert(progress.text()).second) {
    Say(progress.text());
  }
}

void Coordinator::PassOnWarnings(const std::string& prefix,
                                 const google::protobuf::RepeatedPtrField<std::string>& warnings) {
  for (int i = 0; i < std::min(warnings.size(), kMaxWarnings); ++i) {
    Warn(prefix + warnings[i].substr(0, kMaxTextBytes));
  }
}

void Coordinator::WarnOnce(const std::string& text) {
  if (said_.size() < kMostSaidOnce && said_.insert(text).second) Warn(text);
}

}  // namespace gradsum
