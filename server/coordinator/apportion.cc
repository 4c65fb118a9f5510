#include "server/coordinator/apportion.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

namespace gradsum {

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

}  // namespace gradsum
