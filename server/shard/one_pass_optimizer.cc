#include "server/shard/one_pass_optimizer.h"

#include <cmath>

#include "common/base/instruction_sets.h"

namespace gradsum {
namespace {

// The gradient that the optimizer sees is sign * gradient + decay * weight.
struct Coupling {
  float sign;
  float decay;

  // A decay of 0 must not turn an infinite weight, as in a mask, into NaN.
  float Apply(float gradient, float weight) const {
    return sign * gradient + decay * (decay == 0 ? 0 : weight);
  }
};

struct AdamStep {
  Coupling coupling;
  float weight_kept, mean_gain, square_kept, square_gain, root_correction, eps, step_size;
};

void Adam(AdamStep k, OnePassSlice s) {
  const int64_t square = 2 * s.stride;
#pragma omp simd
  for (int64_t i = 0; i < s.size; ++i) {
    const float weight = s.current[i];
    const float gradient = k.coupling.Apply(s.gradient[i], weight);
    const float mean = s.current[s.stride + i] + k.mean_gain * (gradient - s.current[s.stride + i]);
    const float variance =
        k.square_kept * s.current[square + i] + k.square_gain * gradient * gradient;
    s.next[i] = weight * k.weight_kept -
                k.step_size * mean / (std::sqrt(variance) * k.root_correction + k.eps);
    s.next[s.stride + i] = mean;
    s.next[square + i] = variance;
  }
}

struct SgdStep {
  Coupling coupling;
  float lr;
  bool has_momentum;
  float velocity_kept, velocity_gain;
  // How much of the gradient and of the new velocity a step takes.
  float of_gradient, of_velocity;
};

void Sgd(SgdStep k, OnePassSlice s) {
  if (!k.has_momentum) {
#pragma omp simd
    for (int64_t i = 0; i < s.size; ++i) {
      s.next[i] = s.current[i] - k.lr * k.coupling.Apply(s.gradient[i], s.current[i]);
    }
    return;
  }
#pragma omp simd
  for (int64_t i = 0; i < s.size; ++i) {
    const float gradient = k.coupling.Apply(s.gradient[i], s.current[i]);
    const float velocity = k.velocity_kept * s.current[s.stride + i] + k.velocity_gain * gradient;
    s.next[i] = s.current[i] - k.lr * (k.of_gradient * gradient + k.of_velocity * velocity);
    s.next[s.stride + i] = velocity;
  }
}

struct Loops {
  void (*adam)(AdamStep, OnePassSlice);
  void (*sgd)(SgdStep, OnePassSlice);
};

const Loops& FastestLoops() {
  static const Loops loops = ForEachInstructionSet([]<typename Set>(Set /*set*/) {
                               return Loops{Set::template Run<Adam>, Set::template Run<Sgd>};
                             }).front();
  return loops;
}

float F(double value) { return static_cast<float>(value); }

}  // namespace

bool HasOnePass(const Rule& rule) {
  return rule.algorithm == v1::ALGORITHM_SGD ||
         ((rule.algorithm == v1::ALGORITHM_ADAM || rule.algorithm == v1::ALGORITHM_ADAMW) &&
          !rule.settings->amsgrad());
}

void ApplyInOnePass(const Rule& rule, double lr_factor, int64_t step, const OnePassSlice& slice) {
  const v1::Hyperparameters& s = *rule.settings;
  const double lr = s.lr() * lr_factor;
  const bool decoupled = rule.algorithm == v1::ALGORITHM_ADAMW;
  const Coupling coupling = {F(s.maximize() ? -1 : 1), F(decoupled ? 0 : s.weight_decay())};
  if (rule.algorithm == v1::ALGORITHM_SGD) {
    return FastestLoops().sgd({.coupling = coupling,
                               .lr = F(lr),
                               .has_momentum = s.momentum() != 0,
                               .velocity_kept = F(step == 1 ? 0 : s.momentum()),
                               .velocity_gain = F(step == 1 ? 1 : 1 - s.dampening()),
                               .of_gradient = F(s.nesterov() ? 1 : 0),
                               .of_velocity = F(s.nesterov() ? s.momentum() : 1)},
                              slice);
  }
  FastestLoops().adam({.coupling = coupling,
                       .weight_kept = F(decoupled ? 1 - lr * s.weight_decay() : 1),
                       .mean_gain = F(1 - s.beta1()),
                       .square_kept = F(s.beta2()),
                       .square_gain = F(1 - s.beta2()),
                       .root_correction = F(1 / std::sqrt(1 - std::pow(s.beta2(), step))),
                       .eps = F(s.eps()),
                       .step_size = F(lr / (1 - std::pow(s.beta1(), step)))},
                      slice);
}

}  // namespace gradsum
