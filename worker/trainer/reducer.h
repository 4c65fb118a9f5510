#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "common/layout/layout.h"
#include "gradsum/v1/device.pb.h"
#include "worker/devices/device_group.h"
#include "worker/model/gradient_hooks.h"
#include "worker/trainer/gradients.h"

namespace gradsum {

// Connects a model's parameters with its group's flat arrays: loads weights from one, and fills
// the other with gradients, handing over each bucket as soon as backward has finished with it and
// all those before. Throws.
class Reducer {
 public:
  // Called after the group has the bucket, in order, once per bucket and attempt.
  using OnBucket = std::function<void(v1::BucketReady)>;

  // `parameters` are in the layout's order. If the group may wait for the other devices, then
  // `before_waiting` is called before it gets a bucket that the others may not have finished.
  Reducer(
      std::vector<at::Tensor> parameters, const Layout& layout, const std::vector<Extent>& buckets,
      std::shared_ptr<DeviceGroup> group, std::function<void()> before_waiting = [] {});

  // Copies the staged weights into the parameters.
  void LoadWeights();
  // What that copied, for as long as nothing new is pulled.
  const std::vector<at::Tensor>& loaded_weights() const { return weight_views_; }

  // Call it at the start of each training attempt. With `stays`, no bucket leaves the worker.
  void ExpectGradient(bool stays = false);

  void ClearGradients();

  // Says that this attempt's backward makes exchanges with other devices. A device that waited in
  // its group for one that waits for it in an exchange would never go on, so where the group may
  // wait, a bucket is held until an exchange has shown that all devices have finished it.
  void ExpectExchanges() { holds_buckets_ = group_->MayWaitForOtherDevices(); }
  // How many buckets could have been handed over, if they are being held.
  int finished_buckets() const;
  // Hands over the first `buckets` buckets. Every device with samples must do so at this point.
  void HandOverAgreed(int buckets);

  // Runs the `backward` of a pass before the last. Its gradients add up in the flat gradient, so
  // that several passes need no more memory than one.
  void Accumulate(const std::function<void()>& backward, double loss_scale = 1);

  // Runs an attempt's last `backward`, if any, and hands over every bucket: the gradients of all
  // of its passes, divided by `loss_scale`, or zeros where there are none.
  //
  // Returns false if a gradient grew after it was handed over, as under reentrant checkpointing.
  // The attempt must then be redone, and from now on buckets wait until backward has ended.
  bool Backward(const std::function<void()>& backward, const OnBucket& on_bucket,
                double loss_scale = 1);

  // Ends an attempt that failed at any point, or has ended. The group gets whatever is in the
  // buckets that it still awaits, so that its devices stay in step. Allocates nothing.
  void Abandon();

  // These three are for an optimizer on the devices, after Backward. `used` is as in v1::Report.
  const std::string& used() const { return used_; }
  // The tensors that hold the sum which stayed.
  std::vector<at::Tensor> KeptSum();
  // Each parameter's part of the sum that stayed or was pulled, in the parameter's shape and at
  // least its precision, and undefined if it has none. Call ClearGradients after the update.
  std::vector<at::Tensor> TakeSum(const std::string& used, bool pulled);

  // Hands over the weights in place of a gradient. Of a group's devices, all but the one that
  // `is_source` add zeros.
  void ContributeWeights(bool is_source, const OnBucket& on_bucket);
  // Hands over `part` times the way from `weights` back to those that were loaded. A tensor that is
  // undefined there counts as unused.
  void ContributeChange(const std::vector<at::Tensor>& weights, double part,
                        const OnBucket& on_bucket);

 private:
  struct Bucket {
    Extent extent;
    int first_tensor = 0;
    int end_tensor = 0;
  };

  std::vector<at::Tensor> ViewsOf(const at::Tensor& flat) const;
  void Begin(const OnBucket& on_bucket);
  // Only where that saves the flat gradient, which adds up in fp32 and which local steps need
  // anyway.
  bool CanStayInPlace(double loss_scale) const {
    return stays_ && layout_.sums_only() && !group_->HasOtherDevices() && loss_scale == 1;
  }
  void OnGradient(int tensor);
  void AddToFlat(int tensor);
  // Hands over the buckets that lie within the first `tensors` tensors.
  void HandOver(int tensors);
  void HandOverNext();
  // Hands over all that is in the flat gradient.
  void HandOverFilled();
  void Gather(const Bucket& bucket);

  const std::vector<at::Tensor> parameters_;
  const Layout layout_;
  // Of the numbers in the flat arrays.
  const at::ScalarType type_ = layout_.holds_doubles() ? at::kDouble : at::kFloat;
  const std::shared_ptr<DeviceGroup> group_;
  const std::function<void()> before_waiting_;
  std::vector<Bucket> buckets_;
  at::Tensor gradient_;
  std::vector<at::Tensor> gradient_views_;
  std::vector<at::Tensor> weight_views_;
  at::Tensor sum_;
  std::vector<at::Tensor> sum_views_;
  Loans loans_;
  bool overlap_ = true;

  // The attempt under way. The callback is null outside its last backward.
  bool begun_ = false;
  bool holds_buckets_ = false;
  bool stays_ = false;
  bool is_accumulating_ = false;
  // Which tensors have something in the flat gradient from earlier passes.
  std::vector<bool> accumulated_ = std::vector<bool>(parameters_.size());
  // There was nothing to sum or unscale, so the gradients are where backward left them.
  bool in_place_ = false;
  DeviceGroup::Payload payload_ = DeviceGroup::Payload::kGradient;
  const OnBucket* on_bucket_ = nullptr;
  double loss_scale_ = 1;
  std::vector<bool> finished_;
  std::string used_;
  // All tensors before these are finished, and taken for the flat gradient.
  int first_unfinished_ = 0;
  int first_ungathered_ = 0;
  // The last one taken, flattened, if later buckets have yet to get their parts of it.
  at::Tensor partly_gathered_;
  int next_bucket_ = 0;
  bool came_late_ = false;
  bool has_warned_of_waiting_ = false;

  const GradientHooks hooks_;
};

}  // namespace gradsum
