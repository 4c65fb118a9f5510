#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "common/protocol/timeline.h"
#include "worker/devices/device_stream.h"
#include "worker/task/workload.h"

namespace gradsum {

// Throws if the agent has ended the stream.
v1::DeviceOrder AwaitOrder(StreamToAgent& agent);

// A device's exchanges with the other devices that have samples in one attempt. Throws.
class Exchanger {
 public:
  Exchanger(StreamToAgent& agent, const v1::DeviceWork& work, Timeline& timeline);

  // The coordinator has given the counts, so none are sent.
  bool assumes_counts() const { return assumes_counts_; }

  // Returns at once, so that forward can run while the answer is on its way.
  void SendCounts(const CountsByName& counts);
  // The whole batch's counts, or this device's if the attempt was dropped.
  const CountsByName& AwaitCounts();

  // As WholeBatchNorm::Exchange.
  bool Sum(const std::string& label, std::vector<double>& values);

  // From the shards, through the agent. It works in a dropped attempt too.
  v1::Rows Fetch(v1::Rows wanted);
  double fetch_seconds() const { return fetch_seconds_; }

  bool dropped() const { return dropped_; }
  // The seconds spent on waiting for answers.
  double waited() const { return waited_; }

 private:
  void Send(v1::Exchange exchange);
  // Nothing once the attempt is dropped.
  std::optional<v1::Exchange> Receive();

  StreamToAgent& agent_;
  Timeline& timeline_;
  const uint64_t attempt_;
  const bool alone_;
  const bool assumes_counts_;
  bool dropped_ = false;
  bool counts_on_their_way_ = false;
  CountsByName counts_;
  double waited_ = 0;
  double fetch_seconds_ = 0;
  // What came while it waited for rows.
  std::deque<v1::DeviceOrder> unread_;
};

}  // namespace gradsum
