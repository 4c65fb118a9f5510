#pragma once

#include <cstdint>
#include <deque>

#include "common/protocol/timeline.h"
#include "worker/devices/device_stream.h"
#include "worker/task/workload.h"
#include "worker/trainer/batch_collective.h"

namespace gradsum {

// Throws if the agent has ended the stream.
v1::DeviceOrder AwaitOrder(StreamToAgent& agent);

// What a device needs from others during one attempt: counts, sums, gathers and rows. Throws.
class Exchanger {
 public:
  Exchanger(const BatchCollective::Parts& parts, const v1::DeviceWork& work);

  // The coordinator has given the counts, so none are sent.
  bool assumes_counts() const { return assumes_counts_; }

  // Returns at once, so that forward can run while the answer is on its way. With `blocks`, the
  // caller will instead wait for the answer before it makes another exchange.
  void SendCounts(const CountsByName& counts, bool blocks);
  // The whole batch's counts, or this device's if the attempt was dropped.
  const CountsByName& AwaitCounts();

  BatchCollective& collective() { return collective_; }

  // From the shards, through the agent. It works in a dropped attempt too.
  v1::Rows Fetch(v1::Rows wanted);
  double fetch_seconds() const { return fetch_seconds_; }

  bool dropped() const { return dropped_ || collective_.dropped(); }
  // The seconds spent on waiting for answers.
  double waited() const { return waited_ + collective_.seconds(); }

 private:
  StreamToAgent& agent_;
  Timeline& timeline_;
  const uint64_t attempt_;
  const bool alone_;
  const bool assumes_counts_;
  BatchCollective collective_;
  bool dropped_ = false;
  bool counts_on_their_way_ = false;
  CountsByName counts_;
  double waited_ = 0;
  double fetch_seconds_ = 0;
  // What came while it waited for rows.
  std::deque<v1::DeviceOrder> unread_;
};

}  // namespace gradsum
