#include "worker/model/mean_losses.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <string_view>
#include <utility>

#include <ATen/core/Reduction.h>
#include <absl/strings/str_cat.h>

#include "worker/task/intercept.h"

namespace gradsum {
namespace {

// With reduction="none" each of these losses gives the numbers that it otherwise averages.
constexpr std::string_view kLosses[] = {"aten::binary_cross_entropy",
                                        "aten::binary_cross_entropy_with_logits",
                                        "aten::cosine_embedding_loss",
                                        "aten::cross_entropy_loss",
                                        "aten::hinge_embedding_loss",
                                        "aten::huber_loss",
                                        "aten::kl_div",
                                        "aten::l1_loss",
                                        "aten::margin_ranking_loss",
                                        "aten::mse_loss",
                                        "aten::multi_margin_loss",
                                        "aten::multilabel_margin_loss",
                                        "aten::nll_loss",
                                        "aten::nll_loss2d",
                                        "aten::nll_loss_nd",
                                        "aten::poisson_nll_loss",
                                        "aten::smooth_l1_loss",
                                        "aten::soft_margin_loss",
                                        "aten::triplet_margin_loss"};

constexpr size_t kMostOtherDivisors = 32;

thread_local MeanLosses* noting = nullptr;
// Not per thread, since a GPU's backward runs on another thread.
std::atomic<bool> in_use = false;

c10::IValue* Find(const c10::OperatorHandle& op, torch::jit::Stack& stack, const char* argument) {
  const std::optional<int> index = op.schema().argumentIndexWithName(argument);
  return index ? ArgumentsOf(op, stack) + *index : nullptr;
}

// Undefined unless the loss has class labels, whose number or weights it divides by.
at::Tensor DivisorOfLabels(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::IValue* ignored = Find(op, stack, "ignore_index");
  if (ignored == nullptr) return {};
  const at::Tensor& target = Find(op, stack, "target")->toTensor();
  if (target.is_floating_point()) return {};
  const at::Tensor labels = target.to(at::kLong).flatten();
  const at::Tensor counted = labels.ne(ignored->toInt());
  const c10::IValue& weights = *Find(op, stack, "weight");
  if (!weights.isTensor() || !weights.toTensor().defined()) return counted.sum();
  // A label that is out of range is for the loss itself to refuse.
  const at::Tensor table = weights.toTensor().detach().flatten();
  return table.index_select(0, labels.clamp(0, table.numel() - 1)).mul(counted).sum(at::kDouble);
}

at::Tensor Average(const at::Tensor& losses, const Number& divisor, bool zero_if_empty) {
  const at::Tensor total = losses.sum(c10::promoteTypes(losses.scalar_type(), at::kFloat));
  if (!divisor.tensor().defined()) {
    const double number = zero_if_empty ? std::max(divisor.plain(), 1.0) : divisor.plain();
    return total.div(number).to(losses.scalar_type());
  }
  const at::Tensor number = divisor.tensor().to(total.scalar_type());
  return total.div(zero_if_empty ? number.masked_fill(number.eq(0), 1) : number)
      .to(losses.scalar_type());
}

void OnLoss(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  c10::IValue& reduction = *Find(op, stack, "reduction");
  if (noting != nullptr && reduction.toInt() == at::Reduction::Sum &&
      op.schema().name() == "aten::kl_div") {
    const at::Tensor input = ArgumentsOf(op, stack)->toTensor();
    op.callBoxed(stack);
    if (!IsTraced(input) && input.dim() > 0) {
      noting->NoteDivergence(stack.back().toTensor(), input.size(0));
    }
    return;
  }
  if (!in_use || reduction.toInt() != at::Reduction::Mean ||
      IsTraced(ArgumentsOf(op, stack)->toTensor())) {
    return op.callBoxed(stack);
  }
  const at::Tensor of_labels = DivisorOfLabels(op, stack);
  reduction = int64_t{at::Reduction::None};
  op.callBoxed(stack);
  const at::Tensor losses = stack.back().toTensor();
  const Number divisor = of_labels.defined() ? Number(of_labels) : Number(losses.numel());
  stack.back() = noting != nullptr ? noting->Note(op.schema().name(), losses, divisor)
                                   : Average(losses, divisor, /*zero_if_empty=*/true);
}

void OnDivision(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::IValue* arguments = ArgumentsOf(op, stack);
  const at::Tensor& dividend = arguments[0].toTensor();
  if (noting == nullptr || IsTraced(dividend)) return op.callBoxed(stack);
  at::Tensor quotient;
  if (op.schema().name() == "aten::mean") {
    noting->NoteDivision({}, dividend.numel());
  } else if (dividend.numel() == 1 && arguments[1].isScalar() && !arguments[1].isComplexDouble()) {
    quotient = noting->NoteDivision(dividend, arguments[1].toScalar().toDouble());
  } else if (dividend.numel() == 1 && arguments[1].isTensor()) {
    const at::Tensor& divisor = arguments[1].toTensor();
    if (divisor.numel() == 1 && !IsTraced(divisor) && !divisor.is_complex()) {
      // A Python number arrives as a tensor on the CPU.
      quotient = noting->NoteDivision(
          dividend, divisor.is_cpu() ? Number(divisor.item<double>()) : Number(divisor.detach()));
    }
  }
  if (!quotient.defined() || op.schema().is_mutable()) return op.callBoxed(stack);
  torch::jit::drop(stack, op.schema().arguments().size());
  stack.emplace_back(std::move(quotient));
}

bool Divides(const c10::FunctionSchema& schema) {
  const std::string& overload = schema.overload_name();
  if (schema.name() == "aten::mean") return overload.empty();
  return (schema.name() == "aten::div" || schema.name() == "aten::div_") &&
         (overload == "Tensor" || overload == "Scalar");
}

c10::DispatchKey LossesKey() {
  static std::once_flag once;
  std::call_once(once, [] {
    const auto wanted = [](const c10::FunctionSchema& schema) {
      return std::ranges::count(kLosses, schema.name()) > 0 && schema.overload_name().empty();
    };
    Intercept(kResultsKey, wanted, OnLoss);
    Intercept(kResultsKey, Divides, OnDivision);
  });
  return kResultsKey;
}

}  // namespace

MeanLosses::MeanLosses(Workload& workload, const std::set<std::string>& per_sample_sites,
                       std::set<std::string> empty_keys)
    : workload_(workload),
      per_sample_sites_(per_sample_sites),
      empty_keys_(std::move(empty_keys)),
      intercepting_(LossesKey()) {
  noting = this;
  in_use = true;
}

MeanLosses::~MeanLosses() {
  noting = nullptr;
  in_use = false;
}

MeanLosses::Pause::Pause() : was_in_use_(in_use.exchange(false)) {}

MeanLosses::Pause::~Pause() { in_use = was_in_use_; }

at::Tensor MeanLosses::Note(const std::string& name, const at::Tensor& losses,
                            const Number& divisor) {
  const std::string site = absl::StrCat(name, " ", workload_.CallSite());
  ++sites_[site];
  if (per_sample_sites_.contains(site)) return Average(losses, divisor, /*zero_if_empty=*/false);
  // A share may skip a call, as for a head that it has no labels for.
  const std::string path = absl::StrCat(site, " ", workload_.CallPath());
  const std::string key = absl::StrCat(path, "#", ++calls_by_path_[path]);
  const at::Tensor value = Average(losses, divisor, !empty_keys_.contains(key));
  means_.push_back({key, value, divisor});
  // A clone, since the step may add to the returned value in place.
  at::Tensor returned = value.clone();
  (slopes_ ? *slopes_ : slopes_.emplace()).AddSource(returned);
  return returned;
}

at::Tensor MeanLosses::NoteDivision(const at::Tensor& dividend, const Number& divisor) {
  const auto [sum, rows] = std::exchange(divergence_, {});
  if (sum.defined() && sum.is_same(dividend) && !divisor.tensor().defined() &&
      divisor.plain() == static_cast<double>(rows)) {
    return Note("aten::kl_div", sum, divisor);
  }
  if (other_divisors_.size() < kMostOtherDivisors) other_divisors_.push_back(divisor);
  return {};
}

void MeanLosses::AddTo(StepResult& result) {
  noting = nullptr;
  result.means = std::move(means_);
  result.mean_sites = std::move(sites_);
  result.other_divisors = std::move(other_divisors_);
  if (!slopes_) return;
  for (auto* terms : {&result.losses, &result.metrics}) {
    for (auto& [name, term] : *terms) {
      if (term.form == Term::Form::kScalar) term.slopes = slopes_->Of(term.total);
    }
  }
  slopes_.reset();
}

std::set<std::string> MeanLosses::EmptyKeys(const CountsByName& counts) {
  std::set<std::string> keys;
  for (const auto& [key, count] : counts) {
    if (count == 0 && key.starts_with("aten::")) keys.insert(key);
  }
  return keys;
}

bool MeanLosses::Noting() { return noting != nullptr; }

}  // namespace gradsum
