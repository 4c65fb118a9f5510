#include <algorithm>
#include <map>
#include <set>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/protocol/clipping.h"
#include "server/consistency/choose_policy.h"

namespace gradsum {
namespace {

// Tells the shards which gradients and versions the open attempts still need.
void SendKeep(const Scheduling& parts) {
  v1::Keep keep;
  keep.set_last_attempt(parts.dispatcher.last_attempt());
  keep.add_versions(parts.run.version);
  for (const Attempt& attempt : parts.dispatcher.attempts()) {
    keep.add_gradients(attempt.assigned_id());
    keep.add_versions(attempt.deferred() ? attempt.inputs().version : attempt.id());
  }
  for (const MemberId shard : parts.members.ShardsInUse()) {
    *parts.run.out.ToShard(shard).mutable_keep() = keep;
  }
}

void ApplyOldestGradient(const Scheduling& parts) {
  const auto attempt = std::ranges::find_if(parts.dispatcher.attempts(), &Attempt::Arrived);
  if (attempt == parts.dispatcher.attempts().end()) return;
  parts.dispatcher.Resume(*attempt);
  SendKeep(parts);
  // A gradient that isn't finite is not applied.
  if (attempt->Complete()) return;
  for (const MemberId shard : parts.members.ShardsInUse()) {
    v1::Apply& apply = *parts.run.out.ToShard(shard).mutable_apply();
    apply.set_attempt(attempt->id());
    apply.set_base(parts.run.version);
    apply.set_gradient(attempt->assigned_id());
    apply.set_scale(ClipScale(parts.run.job.clip_grad_norm(), attempt->GradientNorm()));
  }
}

// Each worker computes a whole batch by itself, in a deferred attempt. The gradients are applied
// one at a time, as they arrive, unless more than max_staleness steps have passed them.
class AsyncPolicy final : public ConsistencyPolicy {
 public:
  v1::ShardSetup ShardSetup(const v1::Job& /*job*/) const override {
    v1::ShardSetup setup;
    setup.set_defers(true);
    return setup;
  }

  void Explain(const Scheduling& parts, const std::vector<MemberId>& workers) const override {
    const int64_t most = parts.run.job.consistency().max_staleness();
    if (most > 0) {
      parts.run.out.Say(
          absl::StrCat("note: async mode gives up the one-device result: a gradient may be up to ",
                       Counted(most, "step"), " old"));
    }
    if (std::ssize(workers) > most + 1) {
      parts.run.out.Warn(absl::StrCat("with max_staleness ", most, ", only ", most + 1, " of the ",
                                      workers.size(), " workers can compute at a time"));
    }
  }

  void Schedule(const Scheduling& parts, std::vector<MemberId> workers) override {
    const RunState& run = parts.run;
    DropStaleAttempts(parts);
    // With more than max_staleness + 1 attempts open, one would be sure to come too late.
    const int64_t most = std::min(run.job.consistency().max_staleness() + 1,
                                  run.plan.NextBarrier(run.steps) - run.steps);
    std::erase_if(prefetched_,
                  [&](auto& one) { return !parts.members.workers.contains(one.first); });
    std::erase_if(workers, [&](MemberId id) { return parts.dispatcher.AttemptOf(id) != nullptr; });
    // If not all workers are needed, those that have prefetched go first.
    std::ranges::stable_partition(workers, [&](MemberId id) { return prefetched_.contains(id); });
    for (const MemberId id : workers) {
      if (std::ssize(parts.dispatcher.attempts()) < most && !run.stopping) Start(parts, id);
    }
    if (!run.stopping) ApplyOldestGradient(parts);
  }

  void OnDropped(const Scheduling& parts, const Attempt& attempt) override {
    if (!attempt.deferred()) return;
    prefetched_.erase(attempt.shares().front().worker);
    SendKeep(parts);
  }

  absl::StatusOr<Verdict> Judge(RunState& run, const Attempt& attempt,
                                const v1::Report& total) override {
    GRADSUM_ASSIGN_OR_RETURN(Verdict verdict, JudgeGradient(run, attempt, total));
    for (Record& step : verdict.steps) {
      step.batch = attempt.inputs().batch + 1;
      step.staleness = run.steps - attempt.inputs().steps;
    }
    return verdict;
  }

 private:
  // Waiting for such an attempt would let one straggler hold up the rest.
  void DropStaleAttempts(const Scheduling& parts) {
    constexpr int64_t kFewestToMention = 20;
    const int64_t oldest = parts.run.steps - parts.run.job.consistency().max_staleness();
    const std::list<Attempt>& open = parts.dispatcher.attempts();
    while (!open.empty() && open.front().inputs().steps < oldest) {
      parts.dispatcher.DropAttemptOf(open.front().shares().front().worker);
      ++too_stale_;
      if (too_stale_ < kFewestToMention || 4 * too_stale_ <= started_) continue;
      parts.run.out.WarnOnce(
          "over a quarter of the gradients come too late and are computed again; raise "
          "consistency.max_staleness, to twice the number of workers or more");
    }
  }

  void Start(const Scheduling& parts, MemberId worker) {
    const RunState& run = parts.run;
    std::set<int64_t> open;
    for (const Attempt& attempt : parts.dispatcher.attempts()) open.insert(attempt.inputs().batch);
    std::set<int64_t> taken = open;
    for (const auto& [other, batch] : prefetched_) {
      if (other != worker) taken.insert(batch);
    }
    int64_t batch = run.batches.FirstBut(taken);
    // Keeping to the synchronous order, and reaching the barrier, matter more than another's
    // prefetch.
    if (run.job.consistency().max_staleness() == 0 || batch >= run.plan.NextBarrier(run.steps)) {
      batch = run.batches.FirstBut(open);
    }
    if (const absl::Status fits = parts.planner.CheckFits({worker}, batch); !fits.ok()) {
      if (parts.members.workers.size() == 1) return parts.planner.OnTooLittleMemory(fits);
      prefetched_.erase(worker);
      return parts.members.Dismiss(worker, fits);
    }

    taken.insert(batch);
    const int64_t next = prefetched_[worker] = run.batches.FirstBut(taken);
    const Attempt& attempt =
        parts.dispatcher.Assign({worker}, {.batch = batch,
                                           .shares = parts.planner.Among({worker}).ForStep(
                                               run.plan.Batch(batch), run.plan.Batch(next)),
                                           .deferred = true});
    parts.members.workers.at(worker).unanswered = attempt.id();
    ++started_;
  }

  // The batch that each worker was told to prefetch.
  std::map<MemberId, int64_t> prefetched_;
  int64_t started_ = 0;
  int64_t too_stale_ = 0;
};

}  // namespace

std::unique_ptr<ConsistencyPolicy> MakeAsyncPolicy() { return std::make_unique<AsyncPolicy>(); }

}  // namespace gradsum
