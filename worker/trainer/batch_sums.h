#pragma once

#include <functional>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/types/span.h>

#include "common/protocol/timeline.h"
#include "gradsum/v1/shard.pb.h"
#include "worker/collective/device_barrier.h"
#include "worker/devices/device_stream.h"
#include "worker/trainer/reducer.h"

namespace gradsum {

// Gives the sums over all workers, or none if the attempt was dropped. See ExchangeLink.
using ExchangeWithWorkers = std::function<v1::ExchangeResponse(
    v1::ExchangeRequest, absl::FunctionRef<bool()> keeps_waiting)>;

// A device's exchanges in one attempt: sums in mid-step over all devices that have samples. A
// worker's devices add theirs up first, and its first device then goes to a shard. Throws.
class BatchSums {
 public:
  // The device's lasting parts.
  struct Parts {
    StreamToAgent& agent;
    const DeviceBarrier& barrier;
    // Null unless the worker has several GPUs.
    Collective* collective;
    // Only the first device has it.
    const ExchangeWithWorkers& workers;
    Reducer& reducer;
    Timeline& timeline;
    int rank = 0;
    int devices = 1;
  };

  BatchSums(const Parts& parts, const v1::DeviceWork& work);

  // As WholeBatchNorm::Exchange.
  bool Sum(const std::string& label, std::vector<double>& numbers, const at::Tensor& values);

  // How many were made.
  int exchanges() const { return next_.exchanges(); }
  bool dropped() const { return dropped_; }
  double seconds() const { return seconds_; }

 private:
  class WaitNotice;

  // Each returns false if the attempt was dropped.
  bool SumOnHost(absl::Span<double> numbers);
  bool SumOverDevices(absl::Span<double> numbers);
  bool SumOverWorkers(absl::Span<double> numbers);
  bool PassBarrier(WaitNotice* notice);

  const Parts parts_;
  const v1::Assignment& assignment_;
  const int busy_;
  // Describes the exchange under way, for the agent.
  v1::Wait next_;
  int rounds_ = 0;
  // How many buckets all of the worker's devices had finished at the last exchange.
  int finished_buckets_ = 0;
  bool dropped_ = false;
  double seconds_ = 0;
};

}  // namespace gradsum
