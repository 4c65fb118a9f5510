#include "worker/step/flat_model.h"

#include <utility>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>

#include "common/base/fault_point.h"

namespace gradsum {

FlatModel::FlatModel(std::vector<at::Tensor> parameters, const Layout& layout,
                     const std::vector<Extent>& buckets, std::shared_ptr<DeviceGroup> group)
    : parameters_(std::move(parameters)),
      layout_(layout),
      group_(std::move(group)),
      hooks_(parameters_, [this](int tensor) { OnGradient(tensor); }) {
  for (const Extent& extent : buckets) {
    const std::vector<Segment> segments = layout.Segments(extent);
    buckets_.push_back({segments.front().tensor, segments.back().tensor + 1});
  }
}

std::vector<at::Tensor> FlatModel::ViewsOf(const at::Tensor& flat) const {
  std::vector<at::Tensor> views;
  for (int i = 0; i < layout_.tensors(); ++i) {
    const Extent extent = layout_.Tensor(i);
    views.push_back(flat.narrow(0, extent.begin, extent.size).view(parameters_[i].sizes()));
  }
  return views;
}

void FlatModel::LoadWeights() {
  // A copy, not a change of storage: it keeps each parameter's strides and type, and its views.
  const at::NoGradGuard no_grad;
  group_->LoadWeights([&](const at::Tensor& flat) {
    if (weight_views_.empty()) weight_views_ = ViewsOf(flat);
    at::_foreach_copy_(parameters_, weight_views_);
  });
}

void FlatModel::Begin(const OnBucket& on_bucket) {
  const at::Tensor flat = group_->BeginGradient();
  if (gradient_views_.empty()) gradient_views_ = ViewsOf(flat);
  begun_ = true;
  on_bucket_ = &on_bucket;
  finished_.assign(parameters_.size(), false);
  used_.assign(parameters_.size(), 0);
  first_unfinished_ = first_ungathered_ = next_bucket_ = 0;
  came_late_ = false;
}

void FlatModel::ClearGradients() {
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
}

bool FlatModel::Backward(const std::function<void()>& backward, const OnBucket& on_bucket,
                         double loss_scale) {
  Begin(on_bucket);
  loss_scale_ = loss_scale;
  if (backward) backward();
  HandOver(layout_.tensors());
  on_bucket_ = nullptr;
  if (came_late_) {
    overlap_ = false;
    ClearGradients();
  }
  return !came_late_;
}

void FlatModel::Abandon() {
  if (!begun_) Begin(OnBucket());
  on_bucket_ = nullptr;
  ClearGradients();
  for (; next_bucket_ < std::ssize(buckets_); ++next_bucket_) group_->Contribute(next_bucket_);
}

void FlatModel::ContributeWeights(const OnBucket& on_bucket) {
  Begin(on_bucket);
  const at::NoGradGuard no_grad;
  at::_foreach_copy_(gradient_views_, parameters_);
  first_ungathered_ = layout_.tensors();
  HandOver(layout_.tensors());
  on_bucket_ = nullptr;
}

void FlatModel::OnGradient(int tensor) {
  if (on_bucket_ == nullptr || !overlap_) return;
  if (tensor < first_ungathered_) came_late_ = true;
  finished_[tensor] = true;
  while (first_unfinished_ < layout_.tensors() && finished_[first_unfinished_]) ++first_unfinished_;
  HandOver(first_unfinished_);
}

void FlatModel::HandOver(int tensors) {
  for (; next_bucket_ < std::ssize(buckets_); ++next_bucket_) {
    const Bucket& bucket = buckets_[next_bucket_];
    if (bucket.end_tensor > tensors) return;
    Gather(bucket.end_tensor);
    group_->Contribute(next_bucket_);
    v1::BucketReady ready;
    ready.set_bucket(next_bucket_);
    ready.set_first_tensor(bucket.first_tensor);
    ready.set_used(used_.substr(bucket.first_tensor, bucket.end_tensor - bucket.first_tensor));
    (*on_bucket_)(std::move(ready));
    FaultPoint("backward");
  }
}

void FlatModel::Gather(int end_tensor) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> views;
  std::vector<at::Tensor> gradients;
  for (; first_ungathered_ < end_tensor; ++first_ungathered_) {
    const int i = first_ungathered_;
    // Taking it frees its memory for the rest of backward.
    const at::Tensor gradient = std::exchange(parameters_[i].mutable_grad(), at::Tensor());
    if (!gradient.defined()) {
      gradient_views_[i].zero_();
      continue;
    }
    used_[i] = 1;
    views.push_back(gradient_views_[i]);
    gradients.push_back(gradient.is_sparse() ? gradient.to_dense() : gradient);
  }
  if (views.empty()) return;
  at::_foreach_copy_(views, gradients);
  if (loss_scale_ != 1) at::_foreach_mul_(views, 1 / loss_scale_);
}

}  // namespace gradsum
