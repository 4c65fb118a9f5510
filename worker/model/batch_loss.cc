#include "worker/model/batch_loss.h"

#include <algorithm>
#include <utility>

#include <torch/csrc/autograd/autograd.h>

#include "common/base/input_error.h"
#include "common/protocol/tally.h"
#include "common/tensor/real.h"
#include "worker/model/gathered.h"

namespace gradsum {
namespace {

// No task can give a term this name.
constexpr char kGradientTerm[] = "";

}  // namespace

BatchLoss::BatchLoss(std::vector<Gathered> calls, const Function& function)
    : calls_(std::move(calls)) {
  CheckGatherSize(calls_);
  const Gathered batch = JoinGathered(calls_);
  if (!batch.values.empty()) terms_ = function(batch);
}

void BatchLoss::Backward(size_t first, size_t end, double loss_scale) {
  loss_scale_ = loss_scale;
  const StepResult terms = std::exchange(terms_, {});
  const at::Tensor loss = ShareOfLoss(terms, ReadCounts(terms));
  std::vector<at::Tensor> own;
  for (size_t call = first; call < end; ++call) {
    for (const auto& [name, value] : calls_[call].values) {
      std::ranges::copy_if(value.tensors, std::back_inserter(own), &at::Tensor::requires_grad);
    }
  }
  if (!loss.defined() || (first > 0 && own.empty())) return;
  // With no inputs named, backward goes to every leaf. The graph is kept, since on one device the
  // loss may lead into the step's.
  torch::autograd::backward({loss_scale == 1 ? loss : loss.to(at::kFloat).mul(loss_scale)}, {},
                            /*retain_graph=*/true, /*create_graph=*/false,
                            first == 0 ? std::vector<at::Tensor>() : own);
}

StepResult BatchLoss::WithGradient(size_t call, StepResult result) const {
  at::Tensor sum;
  for (const auto& [name, leaves] : calls_[call].values) {
    const std::vector<at::Tensor>& tensors = result.gathered.values[name].tensors;
    for (size_t i = 0; i < leaves.tensors.size(); ++i) {
      const at::Tensor& gradient = leaves.tensors[i].grad();
      if (!gradient.defined()) continue;
      if (i >= tensors.size() || tensors[i].sizes() != gradient.sizes()) {
        throw InputError("the gathered value \"" + name + "\" has other shapes in a second call " +
                         "on the same samples; draw only from the global random generators");
      }
      const at::Tensor part = AsReal(tensors[i]).mul(AsReal(gradient)).sum().to(at::kFloat);
      sum = sum.defined() ? sum.add(part) : part;
    }
  }
  if (sum.defined()) result.losses[kGradientTerm] = {Term::Form::kSum, sum, 0, 1 / loss_scale_};
  return result;
}

PendingReport BatchLoss::StartReport(size_t first, size_t end, int64_t weight) const {
  double own = 0;
  double all = 0;
  for (size_t call = 0; call < calls_.size(); ++call) {
    all += static_cast<double>(calls_[call].samples);
    if (call >= first && call < end) own += static_cast<double>(calls_[call].samples);
  }
  return [pending = gradsum::StartReport(terms_), own, all, weight] {
    const v1::Report whole = pending();
    v1::Report report = AsBatchValues(whole, weight);
    for (const v1::Term& loss : whole.losses()) {
      (*report.mutable_batch_losses())[loss.name()] = TermValue(loss, whole);
    }
    for (auto* terms : {report.mutable_losses(), report.mutable_metrics()}) {
      for (v1::Term& term : *terms) {
        if (term.is_sum()) term.set_total(term.total() * (own / all));
      }
    }
    return report;
  };
}

void AddBatchTerms(v1::Report& step, const v1::Report& batch_terms) {
  const auto add = [](auto& terms, const auto& more) {
    for (const v1::Term& term : more) {
      if (std::ranges::count(terms, term.name(), &v1::Term::name) > 0) {
        throw InputError("step and batch_loss both return a term \"" + term.name() +
                         "\"; give one of them another name");
      }
      *terms.Add() = term;
    }
  };
  add(*step.mutable_losses(), batch_terms.losses());
  add(*step.mutable_metrics(), batch_terms.metrics());
}

}  // namespace gradsum
