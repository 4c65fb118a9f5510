#include "server/coordinator/load_balancer.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

#include "common/protocol/shares.h"

namespace gradsum {
namespace {

constexpr int64_t kNoLimit = int64_t{1} << 40;

// A median of this many steps ignores warm-up and the odd stall.
constexpr size_t kMeasuredSteps = 7;
// New shapes cost a GPU fresh tuning and allocations, so noise must not move the shares.
constexpr double kLeastGain = 0.08;
constexpr double kLeastGainSeconds = 0.002;
constexpr double kKeptPerStep = 0.8;

// The smaller of two limits, where 0 is none.
int64_t Tighter(int64_t a, int64_t b) { return a == 0 || b == 0 ? a + b : std::min(a, b); }

int64_t Half(int64_t samples) { return (samples + 1) / 2; }

// The most that a device's one pass may have, if it stays `margin` below what ran out of memory.
int64_t Cap(const DeviceStats& device, double margin) {
  const auto below = static_cast<int64_t>(static_cast<double>(device.too_many - 1) * (1 - margin));
  const int64_t cap = device.too_many == 0 ? kNoLimit : std::max<int64_t>(below, 1);
  return Tighter(cap, device.max_samples);
}

double Median(const std::deque<double>& values) {
  std::vector<double> sorted(values.begin(), values.end());
  std::ranges::sort(sorted);
  return sorted[sorted.size() / 2];
}

}  // namespace

std::vector<int64_t> Apportion(int64_t units, const std::vector<double>& speeds,
                               const std::vector<int64_t>& caps) {
  const int64_t devices = std::ssize(speeds);
  std::vector<int64_t> counts(devices);
  if (units <= devices) {
    std::fill_n(counts.begin(), units, 1);
    return counts;
  }

  // A start that is sure to be no more than the answer leaves about one unit a device to deal.
  const double seconds =
      static_cast<double>(units - devices) / std::accumulate(speeds.begin(), speeds.end(), 0.0);
  using Finish = std::pair<double, int64_t>;
  std::priority_queue<Finish, std::vector<Finish>, std::greater<>> with_one_more;
  const auto offer = [&](int64_t i) {
    if (counts[i] < caps[i]) {
      with_one_more.emplace(static_cast<double>(counts[i] + 1) / speeds[i], i);
    }
  };
  for (int64_t i = 0; i < devices; ++i) {
    counts[i] = std::clamp<int64_t>(static_cast<int64_t>(seconds * speeds[i]), 1, caps[i]);
    units -= counts[i];
    offer(i);
  }
  for (; units > 0; --units) {
    const int64_t soonest = with_one_more.top().second;
    with_one_more.pop();
    ++counts[soonest];
    offer(soonest);
  }
  return counts;
}

bool DeviceStats::NoteOutOfMemory(int64_t samples, bool evaluating) {
  int64_t& smallest = evaluating ? too_many_to_evaluate : too_many;
  const int64_t before = std::exchange(smallest, Tighter(smallest, samples));
  return smallest != before;
}

void DeviceStats::NoteTime(int64_t samples, double seconds) {
  share = samples;
  if (samples == 0 || std::isnan(seconds)) return;
  seconds = std::clamp(seconds, 1e-6, 1e6);
  recent_samples = kKeptPerStep * recent_samples + static_cast<double>(samples);
  recent_seconds = kKeptPerStep * recent_seconds + seconds;
  measured.push_back(static_cast<double>(samples) / seconds);
  if (measured.size() > kMeasuredSteps) measured.pop_front();
}

int64_t LoadBalancer::Capacity() const {
  int64_t capacity = 0;
  for (const DeviceStats* device : devices_) capacity += one_pass_ ? Cap(*device, 0) : kNoLimit;
  return capacity;
}

// A device that hasn't been measured is taken for an average one.
std::vector<double> LoadBalancer::Speeds(double DeviceStats::* speed) const {
  std::vector<double> speeds;
  speeds.reserve(devices_.size());
  for (const DeviceStats* device : devices_) speeds.push_back(device->*speed);
  const auto known = static_cast<double>(std::ssize(speeds) - std::ranges::count(speeds, 0));
  std::ranges::replace(speeds, 0,
                       known == 0 ? 1 : std::accumulate(speeds.begin(), speeds.end(), 0.0) / known);
  return speeds;
}

std::vector<v1::Range> LoadBalancer::Cut(const v1::Range& range, std::vector<double> speeds,
                                         bool one_pass) const {
  std::vector<int64_t> caps(devices_.size(), UnitsOf(range));
  if (one_pass) {
    for (size_t i = 0; i < caps.size(); ++i) caps[i] = Cap(*devices_[i], /*margin=*/0.2);
    if (std::accumulate(caps.begin(), caps.end(), int64_t{0}) < UnitsOf(range)) {
      // Memory is so short that it alone decides: all get equally close to their limits.
      for (size_t i = 0; i < caps.size(); ++i) caps[i] = Cap(*devices_[i], 0);
      speeds.assign(caps.begin(), caps.end());
    }
  }
  std::vector<v1::Range> shares;
  int64_t begin = 0;
  for (const int64_t count : Apportion(UnitsOf(range), speeds, caps)) {
    shares.push_back(Slice(range, begin, begin + count));
    begin += count;
  }
  return shares;
}

int64_t LoadBalancer::PassSize(const DeviceStats& device) const {
  return one_pass_ ? 0 : Tighter(device.max_samples, Half(device.too_many));
}

std::vector<v1::DeviceShare> LoadBalancer::ForStep(const v1::Range& batch,
                                                   const v1::Range& next) const {
  const std::vector<v1::Range> now = Cut(batch, Speeds(&DeviceStats::speed), one_pass_);
  const std::vector<v1::Range> then =
      Cut(next, Speeds(&DeviceStats::next_speed), one_pass_ && SizeOf(next) <= Capacity());
  std::vector<v1::DeviceShare> shares(devices_.size());
  for (size_t i = 0; i < shares.size(); ++i) {
    *shares[i].mutable_range() = now[i];
    *shares[i].mutable_next() = then[i];
    shares[i].set_pass_size(PassSize(*devices_[i]));
    shares[i].set_next_pass_size(shares[i].pass_size());
  }
  return shares;
}

std::vector<v1::DeviceShare> LoadBalancer::ForEvaluation(const v1::Range& set,
                                                         const v1::Range& next,
                                                         int64_t known_to_fit) const {
  const std::vector<double> speeds = Speeds(&DeviceStats::speed);
  const std::vector<v1::Range> now = Cut(set, speeds, /*one_pass=*/false);
  const std::vector<v1::Range> then = Cut(next, speeds, one_pass_ && SizeOf(next) <= Capacity());
  std::vector<v1::DeviceShare> shares(devices_.size());
  for (size_t i = 0; i < shares.size(); ++i) {
    const DeviceStats& device = *devices_[i];
    *shares[i].mutable_range() = now[i];
    *shares[i].mutable_next() = then[i];
    shares[i].set_pass_size(Tighter(Tighter(known_to_fit, device.max_samples),
                                    Half(Tighter(device.too_many, device.too_many_to_evaluate))));
    shares[i].set_next_pass_size(PassSize(device));
  }
  return shares;
}

void LoadBalancer::Rebalance(const v1::Range& full_batch) {
  for (DeviceStats* device : devices_) device->speed = device->next_speed;
  if (SizeOf(full_batch) > Capacity() || std::ranges::any_of(devices_, [](const DeviceStats* d) {
        return d->measured.size() < kMeasuredSteps;
      })) {
    return;
  }
  std::vector<double> measured;
  for (DeviceStats* device : devices_) {
    measured.push_back(Median(device->measured));
    device->measured.clear();
  }
  const auto step_seconds = [&](const std::vector<double>& speeds) {
    const std::vector<v1::Range> shares = Cut(full_batch, speeds, one_pass_);
    double slowest = 0;
    for (size_t i = 0; i < shares.size(); ++i) {
      slowest = std::max(slowest, static_cast<double>(SizeOf(shares[i])) / measured[i]);
    }
    return slowest;
  };
  const double before = step_seconds(Speeds(&DeviceStats::speed));
  if (before - step_seconds(measured) < std::max(kLeastGain * before, kLeastGainSeconds)) return;
  for (size_t i = 0; i < devices_.size(); ++i) devices_[i]->next_speed = measured[i];
}

}  // namespace gradsum
