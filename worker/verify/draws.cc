#include "worker/verify/draws.h"

#include <algorithm>
#include <mutex>
#include <string_view>

#include "worker/task/intercept.h"

namespace gradsum {
namespace {

constexpr std::string_view kRandomOperators[] = {"aten::_sample_dirichlet",
                                                 "aten::_standard_gamma",
                                                 "aten::bernoulli",
                                                 "aten::bernoulli_",
                                                 "aten::binomial",
                                                 "aten::cauchy_",
                                                 "aten::exponential_",
                                                 "aten::geometric_",
                                                 "aten::log_normal_",
                                                 "aten::multinomial",
                                                 "aten::normal",
                                                 "aten::normal_",
                                                 "aten::poisson",
                                                 "aten::rand",
                                                 "aten::rand_like",
                                                 "aten::randint",
                                                 "aten::randint_like",
                                                 "aten::randn",
                                                 "aten::randn_like",
                                                 "aten::random_",
                                                 "aten::randperm",
                                                 "aten::uniform_"};

thread_local Draws* current = nullptr;

void OnRandomOperator(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (current == nullptr) return op.callBoxed(stack);
  std::vector<double> bounds;
  for (const c10::IValue* argument = ArgumentsOf(op, stack);
       argument != stack.data() + stack.size(); ++argument) {
    if (argument->isInt() || argument->isDouble()) {
      bounds.push_back(argument->toScalar().toDouble());
    }
  }
  if (op.schema().name() == "aten::multinomial") {
    bounds.push_back(static_cast<double>(ArgumentsOf(op, stack)->toTensor().size(-1)));
  }
  op.callBoxed(stack);
  if (!stack.empty() && stack.back().isTensor() && !IsTraced(stack.back().toTensor())) {
    current->OnDraw(op.schema().name(), bounds, stack.back().toTensor());
  }
}

c10::DispatchKey DrawsKey() {
  static std::once_flag once;
  std::call_once(once, [] {
    const auto wanted = [](const c10::FunctionSchema& schema) {
      return std::ranges::count(kRandomOperators, schema.name()) > 0 &&
             schema.returns().size() == 1;
    };
    Intercept(kResultsKey, wanted, OnRandomOperator);
  });
  return kResultsKey;
}

}  // namespace

Draws::Scope::Scope(Draws& draws, int64_t samples) : intercepting_(DrawsKey()) {
  current = &draws;
  draws.samples_ = samples;
  if (draws.runs_ == 1) draws.whole_samples_ = samples;
}

Draws::Scope::~Scope() { current = nullptr; }

void Draws::Rewind() {
  ++runs_;
  in_doubt_ = false;
  for (auto& [name, site] : sites_) {
    site.next = 0;
    for (Draw& draw : site.draws) draw = {draw.values, draw.bounds};
  }
}

bool Draws::Aligned() const {
  return !in_doubt_ && std::ranges::all_of(sites_, [](const auto& site) {
    return std::ranges::all_of(
        site.second.draws, [](const Draw& draw) { return draw.used && draw.taken == draw.rows; });
  });
}

void Draws::OnDraw(const std::string& name, const std::vector<double>& bounds,
                   const at::Tensor& result) {
  Site& site = sites_[name + workload_.CallSite()];
  if (runs_ == 1) return site.draws.push_back({result.detach().clone(), bounds});
  if (site.draws.empty()) {
    in_doubt_ = true;
    return;
  }
  Draw& draw = site.draws[site.next++ % site.draws.size()];
  draw.used = true;
  if (bounds != draw.bounds) {
    // Drawing among the batch's samples, as mixup does, is a true difference.
    std::vector<double> scaled = draw.bounds;
    const auto among = std::ranges::mismatch(scaled, bounds).in1;
    if (among != scaled.end() && *among == static_cast<double>(whole_samples_)) {
      *among = static_cast<double>(samples_);
    }
    in_doubt_ = in_doubt_ || scaled != bounds;
    return;
  }
  if (const at::Tensor part = PartOf(draw, result.sizes()); part.defined()) {
    result.variable_data().copy_(part);
  } else {
    in_doubt_ = true;
  }
}

at::Tensor Draws::PartOf(Draw& draw, at::IntArrayRef shape) {
  const at::IntArrayRef whole = draw.values.sizes();
  if (shape == whole) return draw.values;
  if (shape.size() != whole.size()) return {};
  // The samples lie along the dimension that shrinks with their number. Others may be padding.
  int64_t along = std::ranges::mismatch(shape, whole).in1 - shape.begin();
  for (int64_t i = std::ssize(shape) - 1; i >= 0; --i) {
    if (shape[i] != whole[i] && shape[i] * whole_samples_ == whole[i] * samples_) along = i;
  }
  // Several rows for each sample may lie in any order.
  in_doubt_ = in_doubt_ || whole[along] != whole_samples_;
  at::Tensor part = draw.values;
  for (int64_t i = 0; i < std::ssize(shape); ++i) {
    const int64_t begin = i == along ? draw.taken : 0;
    if (begin + shape[i] > whole[i]) return {};
    part = part.narrow(i, begin, shape[i]);
  }
  draw.taken += shape[along];
  draw.rows = whole[along];
  return part;
}

}  // namespace gradsum
