#include "worker/verify/rounding.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <string_view>

#include <ATen/Context.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <absl/cleanup/cleanup.h>

namespace gradsum {
namespace {

constexpr Tolerance kTf32 = {.loss = 5e-3, .gradient = 0.1};
constexpr Tolerance kHalf = {.loss = 4e-2, .gradient = 0.25};

// ATen's observers are plain functions, with no room for state.
thread_local Tolerance coarsest;

bool IsProduct(std::string_view op) {
  return op == "aten::mm" || op == "aten::addmm" || op == "aten::bmm" || op == "aten::baddbmm" ||
         op == "aten::convolution" || op == "aten::_cudnn_rnn" || op == "aten::mkldnn_rnn_layer" ||
         op == "aten::scaled_dot_product_attention";
}

bool MayUseTf32(std::string_view op) {
  at::Float32Op kind = at::Float32Op::MATMUL;
  if (op == "aten::convolution") kind = at::Float32Op::CONV;
  if (op == "aten::_cudnn_rnn") kind = at::Float32Op::RNN;
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, kind) ==
         at::Float32Precision::TF32;
}

std::unique_ptr<at::ObserverContext> Observe(const at::RecordFunction& call) {
  if (!IsProduct(call.name()) || call.inputs().empty() || !call.inputs()[0].isTensor()) {
    return nullptr;
  }
  const at::Tensor& input = call.inputs()[0].toTensor();
  if (c10::isReducedFloatingType(input.scalar_type())) {
    coarsest = kHalf;
  } else if (input.is_cuda() && MayUseTf32(call.name()) && coarsest.loss < kTf32.loss) {
    coarsest = kTf32;
  }
  return nullptr;
}

}  // namespace

Tolerance WatchPrecision(const std::function<void()>& step) {
  coarsest = {};
  const at::CallbackHandle observer = at::addThreadLocalCallback(
      at::RecordFunctionCallback(Observe).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  const absl::Cleanup remove_observer = [observer] { at::removeCallback(observer); };
  step();
  return coarsest;
}

double LossDifference(double a, double b, double magnitude) {
  if (!std::isfinite(a) || !std::isfinite(b)) return std::numeric_limits<double>::infinity();
  // A loss near zero is often what is left of larger numbers, and has their rounding errors.
  constexpr double kSmallestMagnitude = 0.1;
  return std::abs(a - b) / std::max({std::abs(a), std::abs(b), magnitude, kSmallestMagnitude});
}

}  // namespace gradsum
