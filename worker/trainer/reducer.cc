#include "worker/trainer/reducer.h"

#include <algorithm>
#include <utility>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/view_as_complex.h>
#include <absl/cleanup/cleanup.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "common/base/fault_point.h"
#include "common/tensor/real.h"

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
    const at::Tensor numbers = flat.narrow(0, extent.begin, extent.size).view(type_);
    views.push_back(numbers.view(AsReal(parameters_[i].detach()).sizes()));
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
  gradient_ = group_->BeginGradient(stays_);
  if (gradient_views_.empty()) gradient_views_ = ViewsOf(gradient_);
  begun_ = true;
  payload_ = DeviceGroup::Payload::kGradient;
  on_bucket_ = &on_bucket;
  finished_.assign(parameters_.size(), false);
  used_.assign(parameters_.size(), 0);
  first_unfinished_ = first_ungathered_ = next_bucket_ = 0;
  came_late_ = has_warned_of_waiting_ = false;
}

void Reducer::ExpectGradient(bool stays) {
  // Those of an attempt that stayed in place, and was then dropped.
  if (std::exchange(in_place_, false)) ClearGradients();
  begun_ = holds_buckets_ = false;
  stays_ = stays;
  accumulated_.assign(parameters_.size(), false);
}

void Reducer::Accumulate(const std::function<void()>& backward, double loss_scale) {
  if (CanStayInPlace(loss_scale)) {
    backward();
    return SeparateGradients(parameters_);
  }
  if (!begun_) Begin(OnBucket());
  on_bucket_ = nullptr;
  is_accumulating_ = true;
  const absl::Cleanup stop = [this] { is_accumulating_ = false; };
  backward();
}

void Reducer::AddToFlat(int tensor) {
  const at::NoGradGuard no_grad;
  const at::Tensor own = std::exchange(parameters_[tensor].mutable_grad(), at::Tensor());
  if (!own.defined()) return;
  const at::Tensor gradient = AsReal(own.is_sparse() ? own.to_dense() : own);
  const at::Tensor& view = gradient_views_[tensor];
  accumulated_[tensor] ? view.add_(gradient) : view.copy_(gradient);
  accumulated_[tensor] = true;
}

void Reducer::ClearGradients() {
  for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
  loans_.End();
}

bool Reducer::Backward(const std::function<void()>& backward, const OnBucket& on_bucket,
                       double loss_scale) {
  in_place_ = CanStayInPlace(loss_scale);
  if (in_place_) {
    if (backward) backward();
    SeparateGradients(parameters_);
    used_.clear();
    for (const at::Tensor& parameter : parameters_) {
      used_ += parameter.grad().defined() ? '\1' : '\0';
    }
    return true;
  }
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
  ClearGradients();
  partly_gathered_.reset();
  if (!group_->MayWaitForOtherDevices()) return;
  if (!begun_) Begin(OnBucket());
  on_bucket_ = nullptr;
  for (; next_bucket_ < std::ssize(buckets_); ++next_bucket_) {
    group_->Contribute(next_bucket_, DeviceGroup::Payload::kNothing);
  }
}

std::vector<at::Tensor> Reducer::KeptSum() {
  if (!in_place_) return {group_->LoadSum(/*pulled=*/false).view(type_)};
  std::vector<at::Tensor> gradients;
  gradients.reserve(parameters_.size());
  for (const at::Tensor& parameter : parameters_) gradients.push_back(parameter.grad());
  return gradients;
}

std::vector<at::Tensor> Reducer::TakeSum(const std::string& used, bool pulled) {
  if (used.size() != parameters_.size()) {
    throw std::out_of_range("the server's commit doesn't fit the model");
  }
  if (!pulled && in_place_) return KeptSum();
  const at::Tensor flat = group_->LoadSum(pulled);
  if (!sum_.is_same(flat)) sum_views_ = ViewsOf(sum_ = flat);
  std::vector<at::Tensor> sums(parameters_.size());
  for (size_t i = 0; i < sums.size(); ++i) {
    if (used[i] == 0) continue;
    const at::Tensor& view = sum_views_[i];
    // A complex number must be aligned.
    sums[i] = parameters_[i].is_complex() ? at::view_as_complex(view.clone()) : loans_.Lend(view);
  }
  return sums;
}

void Reducer::ContributeWeights(bool is_source, const OnBucket& on_bucket) {
  Begin(on_bucket);
  const at::NoGradGuard no_grad;
  if (!is_source) gradient_.zero_();
  if (is_source && !parameters_.empty()) at::_foreach_copy_(gradient_views_, parameters_);
  payload_ = DeviceGroup::Payload::kWeights;
  HandOverFilled();
}

void Reducer::ContributeChange(const std::vector<at::Tensor>& weights, double part,
                               const OnBucket& on_bucket) {
  ExpectGradient();
  Begin(on_bucket);
  const at::NoGradGuard no_grad;
  for (size_t i = 0; i < weights.size(); ++i) {
    const at::Tensor& change = gradient_views_[i];
    if (!weights[i].defined()) {
      change.zero_();
      continue;
    }
    used_[i] = 1;
    change.copy_(weight_views_[i]).sub_(weights[i]).mul_(part);
    // An infinite weight that has stayed so, as in a mask, has not changed.
    change.masked_fill_(weight_views_[i].eq(weights[i]), 0);
  }
  HandOverFilled();
}

void Reducer::HandOverFilled() {
  first_ungathered_ = layout_.tensors();
  HandOver(layout_.tensors());
  on_bucket_ = nullptr;
}

void Reducer::OnGradient(int tensor) {
  if (is_accumulating_) return AddToFlat(tensor);
  if (on_bucket_ == nullptr || !overlap_) return;
  if (tensor < first_ungathered_) came_late_ = true;
  finished_[tensor] = true;
  while (first_unfinished_ < layout_.tensors() && finished_[first_unfinished_]) ++first_unfinished_;
  if (!holds_buckets_) HandOver(first_unfinished_);
}

int Reducer::finished_buckets() const {
  if (on_bucket_ == nullptr || !holds_buckets_) return 0;
  const auto end = std::ranges::upper_bound(buckets_, first_unfinished_, {}, &Bucket::end_tensor);
  return static_cast<int>(end - buckets_.begin());
}

void Reducer::HandOverAgreed(int buckets) {
  // Activation checkpointing makes exchanges in a forward that it runs during backward.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  while (next_bucket_ < buckets) HandOverNext();
}

void Reducer::HandOver(int tensors) {
  while (next_bucket_ < std::ssize(buckets_) && buckets_[next_bucket_].end_tensor <= tensors) {
    if (group_->MayWaitForOtherDevices() && !std::exchange(has_warned_of_waiting_, true)) {
      before_waiting_();
    }
    HandOverNext();
  }
}

void Reducer::HandOverNext() {
  const Bucket& bucket = buckets_[next_bucket_];
  Gather(bucket);
  group_->Contribute(next_bucket_, payload_);
  v1::BucketReady ready;
  ready.set_bucket(next_bucket_++);
  ready.set_first_tensor(bucket.first_tensor);
  ready.set_used(used_.substr(bucket.first_tensor, bucket.end_tensor - bucket.first_tensor));
  if (!stays_) (*on_bucket_)(std::move(ready));
  FaultPoint("backward");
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
    const int64_t width = layout_.holds_doubles() ? 2 : 1;
    views.push_back(gradient_.narrow(0, begin, size).view(type_));
    gradients.push_back(partly_gathered_.narrow(0, (begin - tensor.begin) / width, size / width));
    if (tensor.end() <= bucket.extent.end()) partly_gathered_.reset();
  };
  if (partly_gathered_.defined()) take_part(layout_.Tensor(bucket.first_tensor));
  for (; first_ungathered_ < bucket.end_tensor; ++first_ungathered_) {
    const int i = first_ungathered_;
    if (accumulated_[i]) {
      AddToFlat(i);
      used_[i] = 1;
      if (loss_scale_ != 1) gradient_views_[i].mul_(1 / loss_scale_);
      continue;
    }
    // Taking it frees its memory for the rest of backward.
    at::Tensor gradient = std::exchange(parameters_[i].mutable_grad(), at::Tensor());
    if (!gradient.defined()) {
      gradient_views_[i].zero_();
      continue;
    }
    used_[i] = 1;
    gradient = AsReal(gradient.is_sparse() ? gradient.to_dense() : gradient);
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
