#include "worker/trainer/reducer.h"

#include <algorithm>
#include <utility>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>
#include <absl/cleanup/cleanup.h>

#include "common/base/fault_point.h"

namespace gradsum {

Reducer::Reducer(std::vector<at::Tensor> parameters, const Layout& layout,
                 const std::vector<Extent>& buckets, std::shared_ptr<DeviceGroup> group,
                 std::function<void()> before_waiting)
    : parameters_(std::move(parameters)),
      layout_(layout),
      group_(std::move(group)),
      before_waiting_(std::move(before_waiting)),
      hooks_(parameters_, [this](int tensor) { OnGradient(tensor); }) {
  for (const Extent& extent : buckets) {
    const std::vector<Segment> segments = layout.Segments(extent);
    buckets_.push_back({extent, segments.front().tensor, segments.back().tensor + 1});
  }
}

std::vector<at::Tensor> Reducer::ViewsOf(const at::Tensor& flat) const {
  std::vector<at::Tensor> views;
  for (int i = 0; i < layout_.tensors(); ++i) {
    const Extent extent = layout_.Tensor(i);
    views.push_back(flat.narrow(0, extent.begin, extent.size).view(parameters_[i].sizes()));
  }
  return views;
}

void Reducer::LoadWeights() {
  if (parameters_.empty()) return;
  // A copy, not a change of storage: it keeps each parameter's strides and type, and its views.
  const at::NoGradGuard no_grad;
  group_->LoadWeights([&](const at::Tensor& flat) {
    if (weight_views_.empty()) weight_views_ = ViewsOf(flat);
    at::_foreach_copy_(parameters_, weight_views_);
  });
}

void Reducer::Begin(const OnBucket& on_bucket) {
  gradient_ = group_->BeginGradient();
  if (gradient_views_.empty()) gradient_views_ = ViewsOf(gradient_);
  begun_ = true;
  payload_ = DeviceGroup::Payload::kGradient;
  on_bucket_ = &on_bucket;
  finished_.assign(parameters_.size(), false);
  used_.assign(parameters_.size(), 0);
  first_unfinished_ = first_ungathered_ = next_bucket_ = 0;
  came_late_ = false;
}

void Reducer::ClearGradients() {
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
}

bool Reducer::Backward(const std::function<void()>& backward, const OnBucket& on_bucket,
                       double loss_scale) {
  Begin(on_bucket);
  // Also after a failure, since the task is then tried out to find the cause.
  const absl::Cleanup stop_handing_over = [this] { on_bucket_ = nullptr; };
  loss_scale_ = loss_scale;
  if (backward) backward();
  HandOver(layout_.tensors());
  if (came_late_) {
    overlap_ = false;
    ClearGradients();
  }
  return !came_late_;
}

void Reducer::Abandon() {
  if (!begun_) Begin(OnBucket());
  on_bucket_ = nullptr;
  ClearGradients();
  partly_gathered_.reset();
  for (; next_bucket_ < std::ssize(buckets_); ++next_bucket_) {
    group_->Contribute(next_bucket_, DeviceGroup::Payload::kNothing);
  }
}

void Reducer::ContributeWeights(const OnBucket& on_bucket) {
  Begin(on_bucket);
  const at::NoGradGuard no_grad;
  if (!parameters_.empty()) at::_foreach_copy_(gradient_views_, parameters_);
  first_ungathered_ = layout_.tensors();
  payload_ = DeviceGroup::Payload::kWeights;
  HandOver(layout_.tensors());
  on_bucket_ = nullptr;
}

void Reducer::OnGradient(int tensor) {
  if (on_bucket_ == nullptr || !overlap_ || holds_buckets_) return;
  if (tensor < first_ungathered_) came_late_ = true;
  finished_[tensor] = true;
  while (first_unfinished_ < layout_.tensors() && finished_[first_unfinished_]) ++first_unfinished_;
  HandOver(first_unfinished_);
}

void Reducer::HandOver(int tensors) {
  for (; next_bucket_ < std::ssize(buckets_); ++next_bucket_) {
    const Bucket& bucket = buckets_[next_bucket_];
    if (bucket.end_tensor > tensors) return;
    Gather(bucket);
    if (next_bucket_ == 0 && group_->MayWaitForOtherDevices()) before_waiting_();
    group_->Contribute(next_bucket_, payload_);
    v1::BucketReady ready;
    ready.set_bucket(next_bucket_);
    ready.set_first_tensor(bucket.first_tensor);
    ready.set_used(used_.substr(bucket.first_tensor, bucket.end_tensor - bucket.first_tensor));
    (*on_bucket_)(std::move(ready));
    FaultPoint("backward");
  }
}

// Of a tensor that goes on past the bucket, only the bucket's part is copied if that can be done,
// so that a large layer starts on its way at once.
void Reducer::Gather(const Bucket& bucket) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> views;
  std::vector<at::Tensor> gradients;
  const auto take_part = [&](Extent tensor) {
    const int64_t begin = std::max(tensor.begin, bucket.extent.begin);
    const int64_t size = std::min(tensor.end(), bucket.extent.end()) - begin;
    views.push_back(gradient_.narrow(0, begin, size));
    gradients.push_back(partly_gathered_.narrow(0, begin - tensor.begin, size));
    if (tensor.end() <= bucket.extent.end()) partly_gathered_.reset();
  };
  if (partly_gathered_.defined()) take_part(layout_.Tensor(bucket.first_tensor));
  for (; first_ungathered_ < bucket.end_tensor; ++first_ungathered_) {
    const int i = first_ungathered_;
    // Taking it frees its memory for the rest of backward.
    at::Tensor gradient = std::exchange(parameters_[i].mutable_grad(), at::Tensor());
    if (!gradient.defined()) {
      gradient_views_[i].zero_();
      continue;
    }
    used_[i] = 1;
    if (gradient.is_sparse()) gradient = gradient.to_dense();
    if (layout_.Tensor(i).end() > bucket.extent.end() && gradient.is_contiguous()) {
      partly_gathered_ = gradient.view({-1});
      take_part(layout_.Tensor(i));
    } else {
      views.push_back(gradient_views_[i]);
      gradients.push_back(gradient);
    }
  }
  if (views.empty()) return;
  at::_foreach_copy_(views, gradients);
  if (loss_scale_ != 1) at::_foreach_mul_(views, 1 / loss_scale_);
}

}  // namespace gradsum
