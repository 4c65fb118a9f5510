#include "worker/model/slopes.h"

#include <cmath>
#include <utility>

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "common/tensor/guard.h"
#include "worker/task/intercept.h"

namespace gradsum {
namespace {

// More numbers than this are no longer a list of losses.
constexpr int64_t kMostElements = 4096;

thread_local Slopes* current = nullptr;

int64_t ElementsInMemory(const at::Tensor& tensor) {
  return static_cast<int64_t>(tensor.storage().nbytes()) / tensor.element_size();
}

bool CanShadow(const at::Tensor& tensor) {
  return MemoryOf(tensor) != nullptr && !IsTraced(tensor) && tensor.is_floating_point() &&
         ElementsInMemory(tensor) <= kMostElements;
}

// Records a graph whatever the step has switched off, out of the sight of activation checkpointing.
class OwnGraph {
 public:
  ~OwnGraph() { at::SavedTensorDefaultHooks::set_tracing(hooks_were_off_); }

 private:
  const c10::InferenceMode with_autograd_{false};
  const c10::impl::ExcludeDispatchKeyGuard without_modes_{
      c10::python_ks.add(kResultsKey).add(kWritesKey)};
  const bool hooks_were_off_ = at::SavedTensorDefaultHooks::set_tracing(true);
};

template <typename Convert>
c10::IValue MapTensors(const c10::IValue& value, const Convert& convert) {
  if (value.isTensor() && value.toTensor().defined()) return convert(value.toTensor());
  if (!value.isTensorList()) return value;
  std::vector<at::Tensor> tensors = value.toTensorVector();
  for (at::Tensor& tensor : tensors) tensor = convert(tensor);
  return tensors;
}

// Null on autograd's threads, which inherit the observer.
Slopes* SlopesFor(const at::RecordFunction& call) {
  return call.operator_name() ? current : nullptr;
}

}  // namespace

Slopes::Slopes() { current = this; }

Slopes::~Slopes() {
  Stop();
  current = nullptr;
}

void Slopes::AddSource(const at::Tensor& value) {
  const OwnGraph own_graph;
  ++depth_;
  sources_.push_back(value.detach().clone().requires_grad_());
  Follow(value, sources_.back());
  --depth_;
  if (observer_) return;
  observer_ = at::addThreadLocalCallback(at::RecordFunctionCallback(OnStart, OnEnd)
                                             .needsInputs(true)
                                             .needsOutputs(true)
                                             .scopes({at::RecordScope::FUNCTION}));
}

std::vector<at::Tensor> Slopes::Of(const Number& scalar) {
  Stop();
  const OwnGraph own_graph;
  at::Tensor shadow;
  if (Follows(scalar.tensor())) shadow = ShadowOf(scalar.tensor());
  if (!scalar.tensor().defined() && items_.contains(scalar.plain())) {
    shadow = items_.at(scalar.plain());
  }
  std::vector<at::Tensor> slopes(sources_.size());
  if (!shadow.defined() || !shadow.requires_grad()) return slopes;
  // What can't be differentiated is no weighted sum, and the check will say so.
  Guard([&] {
    slopes = torch::autograd::grad({shadow}, sources_, {}, /*retain_graph=*/true,
                                   /*create_graph=*/false, /*allow_unused=*/true);
  }).IgnoreError();
  return slopes;
}

bool Slopes::Follows(const at::Tensor& tensor) {
  if (current == nullptr) return false;
  const auto found = current->memory_.find(MemoryOf(tensor));
  return found != current->memory_.end() && found->second.flat.dtype() == tensor.dtype();
}

std::unique_ptr<at::ObserverContext> Slopes::OnStart(const at::RecordFunction& call) {
  if (Slopes* self = SlopesFor(call); self != nullptr && self->depth_++ == 0) {
    Guard([&] { self->Repeat(call); }).IgnoreError();
  }
  return nullptr;
}

void Slopes::OnEnd(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  Slopes* self = SlopesFor(call);
  if (self == nullptr) return;
  if (self->depth_ == 1) Guard([&] { self->FollowResults(call); }).IgnoreError();
  --self->depth_;
}

// Before the operator runs, since it may overwrite an input.
void Slopes::Repeat(const at::RecordFunction& call) {
  // A call from TorchScript comes with the interpreter's whole stack.
  const auto inputs = call.inputs().slice(call.inputs().size() - call.num_inputs());
  bool derived = false;
  bool small = true;
  for (const c10::IValue& input : inputs) {
    MapTensors(input, [&](const at::Tensor& tensor) {
      derived = derived || Follows(tensor);
      small = small && !IsTraced(tensor) && tensor.numel() <= kMostElements;
      return tensor;
    });
  }
  const std::optional<c10::OperatorName> name = call.operator_name();
  if (!derived || !small || !name) return;
  const OwnGraph own_graph;
  if (name->name == "aten::item") {
    results_ = {ShadowOf(inputs[0].toTensor()).clone()};
    return;
  }
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(
      name->name.c_str(), name->overload_name.c_str());
  const std::vector<c10::Argument>& returns = op.schema().returns();
  if (returns.empty() || returns[0].type()->kind() != c10::TypeKind::TensorType ||
      op.hasTag(at::Tag::nondeterministic_seeded)) {
    return;
  }
  torch::jit::Stack stack;
  for (const c10::Argument& argument : op.schema().arguments()) {
    const bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    stack.push_back(MapTensors(inputs[stack.size()], [&](const at::Tensor& tensor) {
      if (written && !Follows(tensor) && CanShadow(tensor)) Follow(tensor, tensor.detach());
      if (!Follows(tensor)) return tensor.detach().clone();
      return written ? ShadowOf(tensor) : ShadowOf(tensor).clone();
    }));
  }
  op.callBoxed(stack);
  results_ = std::move(stack);
}

void Slopes::FollowResults(const at::RecordFunction& call) {
  const torch::jit::Stack shadows = std::exchange(results_, {});
  const OwnGraph own_graph;
  if (call.outputs().size() < shadows.size()) return;
  for (size_t i = 0; i < shadows.size(); ++i) {
    const c10::IValue& result = call.outputs()[call.outputs().size() - shadows.size() + i];
    if (result.isDouble() && !std::isnan(result.toDouble())) {
      items_[result.toDouble()] = shadows[i].toTensor();
    }
    if (result.isTensor() && CanShadow(result.toTensor()) && !Follows(result.toTensor())) {
      Follow(result.toTensor(), shadows[i].toTensor());
    }
  }
}

void Slopes::Follow(const at::Tensor& tensor, const at::Tensor& shadow) {
  const at::Tensor flat = tensor.detach().as_strided({ElementsInMemory(tensor)}, {1}, 0).clone();
  memory_[MemoryOf(tensor)] = {tensor.storage(), flat};
  ShadowOf(tensor).copy_(shadow);
}

at::Tensor Slopes::ShadowOf(const at::Tensor& tensor) const {
  return memory_.at(MemoryOf(tensor))
      .flat.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

void Slopes::Stop() {
  if (observer_) at::removeCallback(*observer_);
  observer_.reset();
}

}  // namespace gradsum
