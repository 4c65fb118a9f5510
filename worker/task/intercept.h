#pragma once

#include <functional>

#include <ATen/core/dispatch/Dispatcher.h>

// Lets gradsum see calls of LibTorch's operators before autocast and autograd do, in Python and in
// C++, and also under inference_mode. It uses two dispatch keys that LibTorch leaves to others. A
// thread's calls are seen while it includes the key, and so are those of a backward that it starts.

namespace gradsum {

// For the operators that write to a tensor.
inline constexpr c10::DispatchKey kWritesKey = c10::DispatchKey::DeferredInit;
// For the operators whose result gradsum replaces: mean losses and random draws.
inline constexpr c10::DispatchKey kResultsKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

// Runs with its key excluded, so that `op.callBoxed(stack)` makes the call that it was given.
using Interceptor = void (*)(const c10::OperatorHandle& op, torch::jit::Stack& stack);

// Installs `interceptor` until the process ends. Operators that aren't `wanted` are not slowed.
void Intercept(c10::DispatchKey key, const std::function<bool(const c10::FunctionSchema&)>& wanted,
               Interceptor interceptor);

// The arguments of the call on top of `stack`.
inline c10::IValue* ArgumentsOf(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  return stack.data() + stack.size() - op.schema().arguments().size();
}

// Whether the tensor is one that torch.compile or vmap works with, and has no values of its own.
bool IsTraced(const at::Tensor& tensor);

// The memory that the tensor is a view of, or null if it has none.
inline const c10::StorageImpl* MemoryOf(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl()
                          : nullptr;
}

}  // namespace gradsum
