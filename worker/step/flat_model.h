#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "common/layout/layout.h"
#include "gradsum/v1/device.pb.h"
#include "worker/devices/device_group.h"
#include "worker/step/gradient_hooks.h"

namespace gradsum {

// Connects a model's parameters with its group's flat arrays: loads weights from one, and fills
// the other with gradients, handing over each bucket as soon as backward has finished with it and
// all those before. Throws.
class FlatModel {
 public:
  // Called after the group has the bucket, in order, once per bucket and attempt.
  using OnBucket = std::function<void(v1::BucketReady)>;

  // `parameters` are in the layout's order.
  FlatModel(std::vector<at::Tensor> parameters, const Layout& layout,
            const std::vector<Extent>& buckets, std::shared_ptr<DeviceGroup> group);

  void LoadWeights();

  // Runs backward from `loss` and hands over every bucket. With an undefined `loss`, they are zero.
  //
  // Returns false if a gradient grew after it was handed over, as under reentrant checkpointing.
  // The attempt must then be redone, and from now on buckets wait until backward has ended.
  bool Backward(const at::Tensor& loss, const OnBucket& on_bucket);

  // Hands over the weights in place of a gradient.
  void ContributeWeights(const OnBucket& on_bucket);

 private:
  struct Bucket {
    int first_tensor = 0;
    int end_tensor = 0;
  };

  std::vector<at::Tensor> ViewsOf(const at::Tensor& flat) const;
  void Begin(const OnBucket& on_bucket);
  void OnGradient(int tensor);
  // Hands over the buckets that lie within the first `tensors` tensors.
  void HandOver(int tensors);
  void Gather(int end_tensor);

  const std::vector<at::Tensor> parameters_;
  const Layout layout_;
  const std::shared_ptr<DeviceGroup> group_;
  std::vector<Bucket> buckets_;
  std::vector<at::Tensor> gradient_views_;
  std::vector<at::Tensor> weight_views_;
  bool overlap_ = true;

  // The attempt under way. Null between attempts.
  const OnBucket* on_bucket_ = nullptr;
  std::vector<bool> finished_;
  std::string used_;
  // All tensors before these are finished, and copied to the flat gradient.
  int first_unfinished_ = 0;
  int first_ungathered_ = 0;
  int next_bucket_ = 0;
  bool came_late_ = false;

  const GradientHooks hooks_;
};

}  // namespace gradsum
