#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/config/schedule.h"
#include "common/protocol/shares.h"
#include "server/consistency/choose_policy.h"

namespace gradsum {
namespace {

using Shares = std::vector<v1::DeviceShare>;
// For each worker, its devices' samples.
using Counts = std::vector<std::vector<int64_t>>;

int64_t Total(const std::vector<int64_t>& devices) {
  return std::accumulate(devices.begin(), devices.end(), int64_t{0});
}

int64_t SamplesOf(absl::Span<const v1::DeviceShare> devices) {
  return devices.back().range().end() - devices.front().range().begin();
}

void TopUpSingleSamples(Counts& workers) {
  for (std::vector<int64_t>& needy : workers) {
    if (Total(needy) != 1) continue;
    std::vector<int64_t>& richest = *std::ranges::max_element(workers, {}, Total);
    if (Total(richest) < 3) return;
    // The last of equals, so that devices without samples stay at the end.
    --*std::max_element(richest.rbegin(), richest.rend());
    ++needy.front();
  }
}

// A worker's share is all that its BatchNorm sees, so no worker is left with a single sample.
Shares SharesOfStep(const Scheduling& parts, const std::vector<MemberId>& workers, int64_t step) {
  const v1::Range batch = parts.run.plan.Batch(step);
  const size_t devices = parts.members.DevicesOf(workers).size();
  const LoadBalancer among_all = parts.planner.Among(workers);
  // Only the next epoch's first batch can be too large, and its own round will say so.
  if (SizeOf(batch) > among_all.Capacity()) return Shares(devices);
  const auto most = std::clamp<int64_t>(SizeOf(batch) / 2, 1, std::ssize(workers));
  const LoadBalancer among_some = parts.planner.Among({workers.begin(), workers.begin() + most});
  if (batch.groups() > 0 || SizeOf(batch) > among_some.Capacity()) {
    return among_all.ForStep(batch, {});
  }
  Shares shares = among_some.ForStep(batch, {});
  shares.resize(devices);

  Counts counts;
  auto share = shares.begin();
  for (const MemberId id : workers) {
    for (int64_t& samples : counts.emplace_back(parts.members.workers.at(id).devices.size())) {
      samples = SizeOf((share++)->range());
    }
  }
  TopUpSingleSamples(counts);
  share = shares.begin();
  int64_t taken = 0;
  for (const std::vector<int64_t>& worker : counts) {
    for (const int64_t samples : worker) {
      *(share++)->mutable_range() = Slice(batch, taken, taken + samples);
      taken += samples;
    }
  }
  return shares;
}

// An attempt is a round: each worker takes several steps by itself, on its shares of the batches,
// and pushes how far its weights have moved. The shards' optimizer treats that as a gradient.
class LocalPolicy final : public ConsistencyPolicy {
 public:
  void Explain(const Scheduling& parts, const std::vector<MemberId>& workers) const override {
    parts.run.out.Say(
        absl::StrCat("note: local mode gives up the one-device result: each worker takes up to ",
                     Counted(parts.run.job.consistency().steps(), "step"), " by itself"));
    ConsistencyPolicy::Explain(parts, workers);
  }

  void Schedule(const Scheduling& parts, std::vector<MemberId> workers) override {
    const RunState& run = parts.run;
    if (workers.empty()) return;
    // A round stays within its epoch, so its first batch is its largest.
    if (const absl::Status fits = parts.planner.CheckFits(workers, run.steps); !fits.ok()) {
      return parts.planner.OnTooLittleMemory(fits);
    }
    const int64_t end =
        std::min(run.steps + run.job.consistency().steps(), run.plan.NextBarrier(run.steps));
    std::vector<Shares> steps;
    int64_t samples = 0;
    Shares next = SharesOfStep(parts, workers, run.steps);
    for (int64_t step = run.steps; step < end; ++step) {
      Shares& now = steps.emplace_back(std::exchange(next, SharesOfStep(parts, workers, step + 1)));
      for (size_t i = 0; i < now.size(); ++i) *now[i].mutable_next() = next[i].range();
      samples += SamplesOf(now);
    }

    const auto add_steps = [&](Attempt::Share& share, v1::Assignment& assignment, size_t first) {
      share.samples = 0;
      for (int64_t number = run.steps; const Shares& all : steps) {
        const auto own = absl::MakeConstSpan(all).subspan(first, assignment.devices_size());
        share.samples += SamplesOf(own);
        v1::LocalStep& step = *assignment.add_local_steps();
        step.mutable_devices()->Assign(own.begin(), own.end());
        step.set_lr_factor(ScheduleFactor(run.job.schedule(), number++, run.plan.total_steps()));
      }
      assignment.set_part_of_round(static_cast<double>(share.samples) /
                                   static_cast<double>(samples));
    };
    Dispatcher::Work work = {
        .batch = run.steps, .shares = steps.front(), .local_steps = static_cast<int>(steps.size())};
    work.common.set_pulls_update(true);
    parts.dispatcher.Assign(workers, std::move(work), add_steps);
  }

  // Each worker has skipped steps and scaled its loss by itself. The workers' weights differ, so
  // their state may differ too.
  absl::StatusOr<Verdict> Judge(RunState& /*run*/, const Attempt& attempt,
                                const v1::Report& /*total*/) override {
    GRADSUM_ASSIGN_OR_RETURN(std::vector<Record> steps, attempt.Records());
    return Verdict{std::move(steps), std::isfinite(attempt.GradientNorm())};
  }
};

}  // namespace

std::unique_ptr<ConsistencyPolicy> MakeLocalPolicy() { return std::make_unique<LocalPolicy>(); }

}  // namespace gradsum
