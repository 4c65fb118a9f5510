#include "worker/trainer/exchanger.h"

#include <utility>

#include "common/base/fault_point.h"
#include "common/tensor/guard.h"

namespace gradsum {

v1::DeviceOrder AwaitOrder(StreamToAgent& agent) {
  v1::DeviceOrder order;
  if (!agent.Read(order)) ThrowIfError(absl::AbortedError("the worker is stopping"));
  return order;
}

Exchanger::Exchanger(const BatchCollective::Parts& parts, const v1::DeviceWork& work)
    : agent_(parts.agent),
      timeline_(parts.timeline),
      attempt_(work.assignment().attempt()),
      alone_(work.alone()),
      assumes_counts_(!work.assignment().assumed_counts().empty()),
      collective_(parts, work),
      counts_(work.assignment().assumed_counts().begin(),
              work.assignment().assumed_counts().end()) {}

void Exchanger::SendCounts(const CountsByName& counts, bool blocks) {
  if (assumes_counts_) return;
  counts_ = counts;
  if (alone_ || dropped()) return;
  v1::DeviceEvent event;
  v1::Counts& own = *event.mutable_counts();
  own.set_attempt(attempt_);
  own.mutable_values()->insert(counts.begin(), counts.end());
  own.set_blocks(blocks);
  own.set_exchanges(collective_.exchanges());
  agent_.Write(event);
  counts_on_their_way_ = true;
}

const CountsByName& Exchanger::AwaitCounts() {
  if (!std::exchange(counts_on_their_way_, false) || dropped()) return counts_;
  FaultPoint("exchange");
  const int64_t start = SteadyNanos();
  if (unread_.empty()) unread_.push_back(AwaitOrder(agent_));
  const v1::DeviceOrder order = std::move(unread_.front());
  unread_.pop_front();
  waited_ += SecondsBetween(start, SteadyNanos());
  timeline_.Add("", "wait for other devices", start);
  dropped_ = !order.has_counts();
  if (!dropped_) {
    counts_ = CountsByName(order.counts().values().begin(), order.counts().values().end());
  }
  return counts_;
}

v1::Rows Exchanger::Fetch(v1::Rows wanted) {
  const int64_t start = SteadyNanos();
  v1::DeviceEvent event;
  *event.mutable_wanted_rows() = std::move(wanted);
  agent_.Write(event);
  v1::DeviceOrder order = AwaitOrder(agent_);
  while (!order.has_rows()) unread_.push_back(std::exchange(order, AwaitOrder(agent_)));
  fetch_seconds_ += SecondsBetween(start, SteadyNanos());
  timeline_.Add("", "wait for rows", start);
  return std::move(*order.mutable_rows());
}

}  // namespace gradsum
