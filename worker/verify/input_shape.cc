#include "worker/verify/input_shape.h"

#include <memory>
#include <optional>
#include <string_view>

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <absl/cleanup/cleanup.h>

namespace gradsum {
namespace {

// ATen's observers are plain functions, with no room for state.
thread_local std::optional<std::vector<int64_t>> first_shape;

std::unique_ptr<at::ObserverContext> Observe(const at::RecordFunction& call) {
  const std::string_view op = call.name();
  if (first_shape ||
      (op != "aten::convolution" && op != "aten::linear" && op != "aten::embedding")) {
    return nullptr;
  }
  const at::Tensor& input = call.inputs()[op == "aten::embedding" ? 1 : 0].toTensor();
  if (input.dim() > 0 && !input.is_nested()) first_shape = input.sizes().slice(1).vec();
  return nullptr;
}

}  // namespace

std::vector<int64_t> WatchInputShape(const std::function<void()>& step) {
  first_shape.reset();
  const at::CallbackHandle observer = at::addThreadLocalCallback(
      at::RecordFunctionCallback(Observe).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  const absl::Cleanup remove_observer = [observer] { at::removeCallback(observer); };
  step();
  return first_shape.value_or(std::vector<int64_t>());
}

}  // namespace gradsum
