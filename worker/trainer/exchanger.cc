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

Exchanger::Exchanger(StreamToAgent& agent, const v1::DeviceWork& work, Timeline& timeline)
    : agent_(agent),
      timeline_(timeline),
      attempt_(work.assignment().attempt()),
      alone_(work.alone()),
      assumes_counts_(!work.assignment().assumed_counts().empty()),
      counts_(work.assignment().assumed_counts().begin(),
              work.assignment().assumed_counts().end()) {}

void Exchanger::SendCounts(const CountsByName& counts) {
  if (assumes_counts_) return;
  counts_ = counts;
  if (alone_) return;
  v1::Exchange exchange;
  exchange.mutable_counts()->insert(counts.begin(), counts.end());
  Send(std::move(exchange));
  counts_on_their_way_ = true;
}

const CountsByName& Exchanger::AwaitCounts() {
  if (!std::exchange(counts_on_their_way_, false)) return counts_;
  if (const std::optional<v1::Exchange> sum = Receive()) {
    counts_ = CountsByName(sum->counts().begin(), sum->counts().end());
  }
  return counts_;
}

bool Exchanger::Sum(const std::string& label, std::vector<double>& values) {
  v1::Exchange exchange;
  exchange.set_label(label);
  exchange.mutable_values()->Assign(values.begin(), values.end());
  Send(std::move(exchange));
  // Answers come in the order of the questions.
  AwaitCounts();
  const std::optional<v1::Exchange> sum = Receive();
  if (!sum) return false;
  if (sum->values_size() != std::ssize(values)) {
    ThrowIfError(absl::OutOfRangeError("the server's answer doesn't fit the layer " + label));
  }
  values.assign(sum->values().begin(), sum->values().end());
  return true;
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

void Exchanger::Send(v1::Exchange exchange) {
  if (dropped_) return;
  exchange.set_attempt(attempt_);
  v1::DeviceEvent event;
  *event.mutable_exchange() = std::move(exchange);
  agent_.Write(event);
}

std::optional<v1::Exchange> Exchanger::Receive() {
  if (dropped_) return std::nullopt;
  FaultPoint("exchange");
  const int64_t start = SteadyNanos();
  if (unread_.empty()) unread_.push_back(AwaitOrder(agent_));
  v1::DeviceOrder order = std::move(unread_.front());
  unread_.pop_front();
  waited_ += SecondsBetween(start, SteadyNanos());
  timeline_.Add("", "wait for other devices", start);
  dropped_ = !order.has_exchange();
  if (dropped_) return std::nullopt;
  return std::move(*order.mutable_exchange());
}

}  // namespace gradsum
