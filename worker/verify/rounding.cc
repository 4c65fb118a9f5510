#include "worker/verify/rounding.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string_view>

#include <ATen/Context.h>
#include <ATen/core/ivalue.h>

#include "common/tensor/guard.h"

namespace gradsum {
namespace {

bool IsProduct(std::string_view op) {
  return op == "aten::mm" || op == "aten::addmm" || op == "aten::bmm" || op == "aten::baddbmm" ||
         op == "aten::convolution" || op == "aten::_cudnn_rnn" || op == "aten::mkldnn_rnn_layer" ||
         op == "aten::scaled_dot_product_attention";
}

// What the libraries may round this operation's fp32 inputs to.
at::Float32Precision PrecisionOf(std::string_view op, c10::Device device) {
  at::Float32Op kind = at::Float32Op::MATMUL;
  if (op == "aten::convolution") kind = at::Float32Op::CONV;
  if (op == "aten::_cudnn_rnn" || op == "aten::mkldnn_rnn_layer") kind = at::Float32Op::RNN;
  return at::globalContext().float32Precision(
      device.is_cuda() ? at::Float32Backend::CUDA : at::Float32Backend::MKLDNN, kind);
}

}  // namespace

// LibTorch has older and newer settings, and raises if they disagree. So an older setting that
// can't be read still has its default.
FullPrecision::FullPrecision() {
  at::Context& context = at::globalContext();
  auto matmul = at::Float32MatmulPrecision::HIGHEST;
  bool cudnn = true;
  Guard([&] { matmul = context.float32MatmulPrecision(); }).IgnoreError();
  Guard([&] { cudnn = context.allowTF32CuDNN(); }).IgnoreError();
  restore_.emplace_back([&context, matmul, cudnn] {
    constexpr const char* kNames[] = {"highest", "high", "medium"};
    context.setFloat32MatmulPrecision(kNames[static_cast<int>(matmul)]);
    context.setAllowTF32CuDNN(cudnn);
  });
  std::vector<std::pair<at::Float32Backend, at::Float32Op>> settings;
  for (const auto backend : {at::Float32Backend::CUDA, at::Float32Backend::MKLDNN}) {
    for (const auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN}) {
      settings.emplace_back(backend, op);
      restore_.emplace_back([&context, backend, op, was = context.float32Precision(backend, op)] {
        context.setFloat32Precision(backend, op, was);
      });
    }
  }
  context.setFloat32MatmulPrecision("highest");
  context.setAllowTF32CuDNN(false);
  for (const auto& [backend, op] : settings) {
    context.setFloat32Precision(backend, op, at::Float32Precision::IEEE);
  }
}

FullPrecision::~FullPrecision() {
  for (const auto& restore : restore_) restore();
}

Tolerance ToleranceFor(const at::RecordFunction& call) {
  if (!IsProduct(call.name()) || call.inputs().empty() || !call.inputs()[0].isTensor()) return {};
  const at::Tensor& input = call.inputs()[0].toTensor();
  const at::Float32Precision precision = PrecisionOf(call.name(), input.device());
  if (c10::isReducedFloatingType(input.scalar_type()) || precision == at::Float32Precision::BF16) {
    return kHalfTolerance;
  }
  return precision == at::Float32Precision::TF32 ? kTf32Tolerance : Tolerance();
}

double LossDifference(double a, double b, double magnitude) {
  if (!std::isfinite(a) || !std::isfinite(b)) return std::numeric_limits<double>::infinity();
  // A loss near zero is often what is left of larger numbers, and has their rounding errors.
  constexpr double kSmallestMagnitude = 0.1;
  return std::abs(a - b) / std::max({std::abs(a), std::abs(b), magnitude, kSmallestMagnitude});
}

}  // namespace gradsum
