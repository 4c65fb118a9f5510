#include <algorithm>
#include <numeric>
#include <utility>

#include "common/step/shares.h"
#include "server/coordinator/coordinator.h"

namespace gradsum {
namespace {

// For each worker, its devices' samples.
using Counts = std::vector<std::vector<int64_t>>;

int64_t Total(const std::vector<int64_t>& devices) {
  return std::accumulate(devices.begin(), devices.end(), int64_t{0});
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

}  // namespace

// It ends with its epoch, so that its first batch is its largest.
void Coordinator::StartRound(const std::vector<MemberId>& workers) {
  const int64_t end = std::min(steps_ + job_.consistency().steps(), plan_.EndOfEpoch(steps_));
  std::vector<Deal> deals;
  Deal next = DealLocalStep(workers, steps_);
  for (int64_t step = steps_; step < end; ++step) {
    Deal& deal = deals.emplace_back(std::exchange(next, DealLocalStep(workers, step + 1)));
    for (size_t i = 0; i < deal.size(); ++i) *deal[i].mutable_next() = next[i].range();
  }
  attempt_ = Assign(workers, steps_, deals);
}

// A worker's share is all that its BatchNorm sees, and that can't take a single sample.
Coordinator::Deal Coordinator::DealLocalStep(const std::vector<MemberId>& workers, int64_t step) {
  const v1::Range batch = plan_.Batch(step);
  const std::vector<DeviceSeat*> devices = roster_.DevicesOf(workers);
  const Sharing among_all(devices, one_pass_);
  // Only the next epoch's first batch can be too large, and its own round will say so.
  if (SizeOf(batch) > among_all.Capacity()) return Deal(devices.size());
  const auto most = std::clamp<int64_t>(SizeOf(batch) / 2, 1, std::ssize(workers));
  const Sharing among_some(roster_.DevicesOf({workers.begin(), workers.begin() + most}), one_pass_);
  if (batch.groups() > 0 || SizeOf(batch) > among_some.Capacity()) {
    return among_all.ForStep(batch, {});
  }
  Deal deal = among_some.ForStep(batch, {});
  deal.resize(devices.size());

  Counts counts;
  auto share = deal.begin();
  for (const MemberId id : workers) {
    for (int64_t& samples : counts.emplace_back(roster_.workers.at(id).devices.size())) {
      samples = SizeOf((share++)->range());
    }
  }
  TopUpSingleSamples(counts);
  share = deal.begin();
  int64_t taken = 0;
  for (const std::vector<int64_t>& worker : counts) {
    for (const int64_t samples : worker) {
      *(share++)->mutable_range() = Slice(batch, taken, taken + samples);
      taken += samples;
    }
  }
  return deal;
}

}  // namespace gradsum
