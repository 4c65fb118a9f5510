#include "worker/task/intercept.h"

#include <map>
#include <memory>

#include <torch/library.h>

namespace gradsum {
namespace {

class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(c10::DispatchKey key, Interceptor interceptor) : key_(key), interceptor_(interceptor) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    const c10::impl::ExcludeDispatchKeyGuard guard(key_);
    interceptor_(op, *stack);
  }

 private:
  c10::DispatchKey key_;
  Interceptor interceptor_;
};

// Never destroyed, since other threads may call operators until the process ends.
torch::Library& LibraryFor(c10::DispatchKey key) {
  static auto* libraries = new std::map<c10::DispatchKey, torch::Library*>;
  torch::Library*& library = (*libraries)[key];
  if (library == nullptr) {
    (new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__))
        ->fallback(torch::CppFunction::makeFallthrough());
    library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  }
  return *library;
}

}  // namespace

void Intercept(c10::DispatchKey key, const std::function<bool(const c10::FunctionSchema&)>& wanted,
               Interceptor interceptor) {
  torch::Library& library = LibraryFor(key);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || !wanted(op->schema())) continue;
    library.impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                             std::make_unique<Kernel>(key, interceptor)));
  }
}

bool IsTraced(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  return tensor.is_meta() || tensor.key_set().has_any(c10::DispatchKeySet(
                                 {Python, Functionalize, FuncTorchBatched, FuncTorchGradWrapper}));
}

}  // namespace gradsum
