#include <map>
#include <string>
#include <utility>

#include "common/base/status.h"
#include "server/consistency/choose_policy.h"

namespace gradsum {
namespace {

// Most losses have the same counts in every full batch. Devices that are told to assume so need no
// exchange before backward, at the price of a redone step when that is wrong.
class CountGuess {
 public:
  // For an attempt at a full batch. Adds the counts once they have stayed the same for long enough.
  void AddTo(v1::Assignment& assignment) const {
    if (IsMade()) assignment.mutable_assumed_counts()->insert(last_.begin(), last_.end());
  }

  // Takes that attempt's total, and returns false if it assumed wrongly. That makes guesses rarer.
  bool Check(const v1::Report& total) {
    std::map<std::string, double> counts(total.divisors().begin(), total.divisors().end());
    for (const v1::Term& loss : total.losses()) {
      if (!loss.is_sum()) counts[loss.name()] = loss.count();
    }
    if (counts == last_) {
      ++streak_;
      return true;
    }
    const bool was_made = IsMade();
    if (was_made) needed_streak_ *= kBackOff;
    last_.swap(counts);
    streak_ = 0;
    return !was_made;
  }

 private:
  static constexpr int64_t kBackOff = 8;

  bool IsMade() const { return streak_ >= needed_streak_ && !last_.empty(); }

  std::map<std::string, double> last_;
  int64_t streak_ = 0;
  int64_t needed_streak_ = kBackOff;
};

// All workers share each batch, and one step follows the other.
class SyncPolicy final : public ConsistencyPolicy {
 public:
  v1::ShardSetup ShardSetup(const v1::Job& job) const override {
    v1::ShardSetup setup;
    setup.set_clips(job.clip_grad_norm() > 0);
    return setup;
  }
  bool AllowsUpdateOnDevices() const override { return true; }

  void Schedule(const Scheduling& parts, std::vector<MemberId> workers) override {
    Start(parts, workers, parts.run.steps, parts.run.plan.Batch(parts.run.steps + 1));
  }

  // Runs the batch of the last step that committed again, and commits nothing of it.
  void TryWeights(const Scheduling& parts, const std::vector<MemberId>& workers) override {
    const int64_t batch = parts.run.steps - parts.run.skipped.in_a_row() - 1;
    if (batch < 0) return parts.run.skipped.NoteTrial(false);
    Start(parts, workers, batch, {});
  }

  absl::StatusOr<Verdict> Judge(RunState& run, const Attempt& attempt,
                                const v1::Report& total) override {
    const int64_t batch = attempt.inputs().batch;
    if (run.plan.IsFull(batch) && !count_guess_.Check(total)) return Verdict();
    GRADSUM_ASSIGN_OR_RETURN(Verdict verdict, JudgeGradient(run, attempt, total));
    if (batch == run.steps) return verdict;
    if (!verdict.steps.empty()) run.skipped.NoteTrial(verdict.commits);
    return Verdict();
  }

 private:
  void Start(const Scheduling& parts, const std::vector<MemberId>& workers, int64_t batch,
             const v1::Range& next) const {
    if (workers.empty()) return;
    if (const absl::Status fits = parts.planner.CheckFits(workers, batch); !fits.ok()) {
      return parts.planner.OnTooLittleMemory(fits);
    }
    Dispatcher::Work work = {
        .batch = batch,
        .shares = parts.planner.Among(workers).ForStep(parts.run.plan.Batch(batch), next)};
    work.common.set_pulls_update(true);
    if (parts.run.plan.IsFull(batch)) count_guess_.AddTo(work.common);
    parts.dispatcher.Assign(workers, std::move(work));
  }

  CountGuess count_guess_;
};

}  // namespace

std::unique_ptr<ConsistencyPolicy> MakeSyncPolicy() { return std::make_unique<SyncPolicy>(); }

}  // namespace gradsum
