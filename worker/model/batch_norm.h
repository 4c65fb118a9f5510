#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "worker/model/replica.h"

// Both classes change what aten::batch_norm does in training, in the whole process and for as long
// as they live. That reaches every module, subclass and functional call, in Python and in C++. At
// most one may live at a time.

namespace gradsum {

// BatchNorm uses the statistics of the whole batch, at two exchanges for each call. InstanceNorm's
// running statistics are the whole batch's, at one exchange.
class WholeBatchNorm {
 public:
  // Replaces `numbers`, and the doubles in `values` if it is defined, with their sums over all
  // devices that have samples. Each such device must make the same calls, with the same `label`, in
  // the same order. Returns false, and leaves both alone, if the attempt was dropped.
  using Exchange = std::function<bool(const std::string& label, std::vector<double>& numbers,
                                      const at::Tensor& values)>;

  WholeBatchNorm(Workload& workload, const Replica& replica, Exchange exchange);
  ~WholeBatchNorm();

  // Says that the next calls are on samples that only stand in for unreadable ones, and don't
  // count.
  void SetStandingIn(bool standing_in);

  // `loss`, which may be undefined, tied to the calls since the last Join that any device's loss
  // depends on, so that backward makes the same exchanges on all. Takes an exchange of its own.
  at::Tensor Join(at::Tensor loss);

  // Runs `body`, which sees the whole batch, with LibTorch's own BatchNorm.
  void Without(const std::function<void()>& body);

  struct State;

 private:
  void Enable();
  void Disable();

  std::shared_ptr<State> state_;
};

// BatchNorm uses its running statistics, or else a mean of 0 and a variance of 1, and updates
// nothing. So BatchNorm doesn't make a sample's result depend on other samples.
class FixedBatchNorm {
 public:
  FixedBatchNorm(Workload& workload, const Replica& replica);
  ~FixedBatchNorm();

  // The layers that WholeBatchNorm would have made an exchange for, since the last TakeLayers.
  std::vector<std::string> TakeLayers() { return std::exchange(layers_, {}); }

 private:
  std::vector<std::string> layers_;
};

}  // namespace gradsum
