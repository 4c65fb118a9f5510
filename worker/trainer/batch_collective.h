#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/types/span.h>

#include "common/protocol/timeline.h"
#include "gradsum/v1/shard.pb.h"
#include "worker/collective/device_barrier.h"
#include "worker/devices/device_stream.h"
#include "worker/model/gathered.h"
#include "worker/trainer/reducer.h"

namespace gradsum {

// Gives the result over all workers, or none if the attempt was dropped. See ExchangeLink.
using ExchangeWithWorkers = std::function<v1::ExchangeResponse(
    v1::ExchangeRequest, absl::FunctionRef<bool()> keeps_waiting)>;

// A device's exchanges in one attempt: sums and gathers in mid-step over all devices that have
// samples. A worker's devices meet first, and its first device then goes to a shard. Throws.
class BatchCollective {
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

  BatchCollective(const Parts& parts, const v1::DeviceWork& work);

  // As WholeBatchNorm::Exchange.
  bool Sum(const std::string& label, std::vector<double>& numbers, const at::Tensor& values);

  // The other devices' parts, in the batch's order.
  struct Others {
    std::vector<PackedCalls> before;
    std::vector<PackedCalls> after;
  };
  // Nothing if the attempt was dropped.
  std::optional<Others> Gather(const PackedCalls& own);

  // How many were made, of both kinds.
  int exchanges() const { return next_.exchanges(); }
  bool has_summed() const { return has_summed_; }
  bool dropped() const { return dropped_; }
  double seconds() const { return seconds_; }

 private:
  class WaitNotice;

  // Each returns false if the attempt was dropped.
  bool SumOnHost(absl::Span<double> numbers);
  bool SumOverDevices(absl::Span<double> numbers);
  bool SumOverWorkers(absl::Span<double> numbers);
  bool GatherOnHost(std::string own, v1::OtherParts& others);
  bool GatherOverDevices(std::string own, WaitNotice* notice, std::vector<std::string>& all);
  bool GatherOnGpus(const at::Tensor& own, int64_t largest, at::Tensor& all);
  // Passes a round, if all devices have come to it for the same exchange.
  bool Meet(WaitNotice* notice);
  bool PassBarrier(WaitNotice* notice);

  // A collective needs every GPU, and no other worker can be reached without the host.
  bool stays_on_gpus() const {
    return parts_.collective != nullptr && busy_ == parts_.devices && assignment_.shares() == 1;
  }
  // For the first device. Drops the attempt for all if there is no result.
  v1::ExchangeResponse AskWorkers(v1::ExchangeRequest request);
  // Times `exchange`, and notes how it ended.
  bool Make(absl::FunctionRef<bool()> exchange);

  const Parts parts_;
  const v1::Assignment& assignment_;
  const int busy_;
  // Describes the exchange under way, for the agent.
  v1::Wait next_;
  int rounds_ = 0;
  // How many buckets all of the worker's devices had finished at the last exchange.
  int finished_buckets_ = 0;
  bool has_summed_ = false;
  bool dropped_ = false;
  double seconds_ = 0;
};

}  // namespace gradsum
