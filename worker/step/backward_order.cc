#include "worker/step/backward_order.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "common/tensor/guard.h"
#include "worker/step/gradient_hooks.h"
#include "worker/step/terms.h"

namespace gradsum {

std::vector<int> LearnBackwardOrder(const std::vector<at::Tensor>& parameters,
                                    const std::function<StepResult()>& forward,
                                    const std::function<void(const at::Tensor&)>& backward) {
  std::vector<int> finished_at(parameters.size(), std::numeric_limits<int>::max());
  int clock = 0;
  Guard([&] {
    const StepResult output = forward();
    const GradientHooks hooks(parameters, [&](int tensor) { finished_at[tensor] = clock++; });
    CountsByName every_term_on;
    for (const auto& [name, term] : output.losses) {
      every_term_on[name] = std::numeric_limits<float>::max();
    }
    const at::Tensor loss = ShareOfLoss(output, every_term_on);
    if (loss.defined()) backward(loss);
  }).IgnoreError();
  for (const at::Tensor& parameter : parameters) parameter.mutable_grad().reset();

  // Among the rest, later layers are the likelier to finish first.
  std::vector<int> order(parameters.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](int tensor) { return finished_at[tensor]; });
  return order;
}

}  // namespace gradsum
