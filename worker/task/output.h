#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include <ATen/core/Tensor.h>

namespace gradsum {

// A plain number, or a tensor with one element.
class Number {
 public:
  template <typename T>
    requires std::is_arithmetic_v<T>
  Number(T value) : value_(static_cast<double>(value)) {}    // NOLINT(*-explicit-constructor)
  Number(at::Tensor tensor) : tensor_(std::move(tensor)) {}  // NOLINT(*-explicit-constructor)

  // Undefined for a plain number.
  const at::Tensor& tensor() const { return tensor_; }
  double plain() const { return value_; }

 private:
  at::Tensor tensor_;
  double value_ = 0;
};

// With S and C the sums of `total` and `count` over the whole batch, the value is
// S / (max(C, floor) + eps). It is 0, with a zero gradient, where that divisor is 0 or C is under
// `min_count`. Both must be sums over this call's samples. The count carries no gradient.
struct Mean {
  Number total;
  Number count;
  double weight = 1;
  double floor = 0;
  double eps = 0;
  double min_count = 0;

  // The mean of all elements of `values`.
  static Mean Of(const at::Tensor& values) { return {values.sum(), values.numel()}; }

  // For a `mean` that the step has already divided by max(count, floor) + eps. Where that divisor
  // is 0, the mean may be NaN. Waits for a GPU to read the count.
  static Mean Of(const at::Tensor& mean, const Number& count, double floor = 0, double eps = 0) {
    const double own = count.tensor().defined() ? count.tensor().item<double>() : count.plain();
    const double divisor = std::max(own, floor) + eps;
    return {.total = divisor == 0 ? Number(0) : Number(mean.to(at::kFloat).mul(divisor)),
            .count = own,
            .floor = floor,
            .eps = eps};
  }
};

// The value is the sum of `total` over the whole batch.
struct Sum {
  Number total;
  double weight = 1;
};

// A tensor with dimensions is the mean of all its elements. A scalar is a loss as it was written
// for one device: a weighted sum of LibTorch's mean losses, and of means over the samples.
using Terms = std::map<std::string, std::variant<Mean, Sum, at::Tensor>>;

// Values for a whole-batch loss, in the samples' order.
struct Gather {
  // One row for each sample.
  std::map<std::string, at::Tensor> stacked;
  // One entry for each sample.
  std::map<std::string, std::vector<at::Tensor>> ragged;

  // A value of `stacked`.
  const at::Tensor& operator[](const std::string& name) const {
    const auto found = stacked.find(name);
    TORCH_CHECK(found != stacked.end(), "the step has gathered no tensor \"", name, "\"");
    return found->second;
  }
};

// The loss is the sum of weight × value over `losses`. A name that one call leaves out adds
// nothing to that term. Calls must agree on a term's settings.
struct Output {
  Terms losses;
  Terms metrics;
  // Optional, and used only in evaluation: one for each sample, for Task::Evaluate.
  std::vector<std::map<std::string, at::Tensor>> predictions;
  // Optional: for Task::BatchLoss.
  Gather gather;
};

}  // namespace gradsum
