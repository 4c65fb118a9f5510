#include "worker/task/watched_tensor.h"

#include <algorithm>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <utility>

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include "worker/task/intercept.h"

namespace gradsum {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_multimap<const c10::StorageImpl*, WatchedTensor*> by_memory;
};

// Never destroyed, as Python may free a WatchedTensor at any time.
Registry& TheRegistry() {
  static auto* registry = new Registry;
  return *registry;
}

thread_local bool copies_before_writes = true;

int64_t VersionOf(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

bool IsWritten(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// The schemas of the norm operators don't declare that they write to these arguments.
bool IsStatistic(const c10::Argument& argument) {
  return argument.name() == "running_mean" || argument.name() == "running_var";
}

bool MayWrite(const c10::FunctionSchema& schema) {
  // These operators leave the memory as it is.
  constexpr std::string_view kOnlyMetadata[] = {
      "aten::as_strided_", "aten::detach_",    "aten::record_stream", "aten::requires_grad_",
      "aten::retain_grad", "aten::set_",       "aten::set_data",      "aten::squeeze_",
      "aten::t_",          "aten::transpose_", "aten::unsqueeze_"};
  if (std::ranges::count(kOnlyMetadata, schema.name()) > 0) return false;
  return std::ranges::any_of(schema.arguments(), IsWritten) ||
         (std::ranges::any_of(schema.arguments(), IsStatistic) &&
          schema.name().find("backward") == std::string::npos);
}

void BeforeWriteTo(const c10::IValue& value) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) BeforeWriteTo(item);
  }
  if (!value.isTensor() || !value.toTensor().defined()) return;
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  const auto [begin, end] = registry.by_memory.equal_range(MemoryOf(value.toTensor()));
  for (auto watched = begin; watched != end; ++watched) watched->second->Suspect();
}

void OnWrite(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const std::vector<c10::Argument>& schema = op.schema().arguments();
  const c10::IValue* arguments = ArgumentsOf(op, stack);
  bool updates_statistics = true;
  for (size_t i = 0; i < schema.size(); ++i) {
    if (schema[i].name() == "training" || schema[i].name() == "use_input_stats") {
      updates_statistics = arguments[i].toBool();
    }
  }
  for (size_t i = 0; i < schema.size(); ++i) {
    if (IsWritten(schema[i]) || (updates_statistics && IsStatistic(schema[i]))) {
      BeforeWriteTo(arguments[i]);
    }
  }
  op.callBoxed(stack);
}

c10::DispatchKey WritesKey() {
  static std::once_flag once;
  std::call_once(once, [] { Intercept(kWritesKey, MayWrite, OnWrite); });
  return kWritesKey;
}

}  // namespace

at::Tensor AsBytes(const at::Tensor& tensor) {
  return tensor.detach()
      .resolve_conj()
      .contiguous()
      .as_strided({tensor.numel()}, {1})
      .view(at::kByte);
}

std::string BytesOf(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  const at::Tensor on_host = AsBytes(tensor).cpu();
  return {static_cast<const char*>(on_host.const_data_ptr()), on_host.nbytes()};
}

WatchedTensor::Scope::Scope(bool copies)
    : guard_(WritesKey()), copied_before_(std::exchange(copies_before_writes, copies)) {}

WatchedTensor::Scope::~Scope() { copies_before_writes = copied_before_; }

WatchedTensor::WatchedTensor(at::Tensor tensor) : tensor_(std::move(tensor)) { Register(); }

WatchedTensor::~WatchedTensor() { Unregister(); }

void WatchedTensor::Register() {
  alias_ = tensor_.variable_data();
  version_ = VersionOf(tensor_);
  const std::lock_guard lock(TheRegistry().mutex);
  TheRegistry().by_memory.emplace(MemoryOf(alias_), this);
}

void WatchedTensor::Unregister() {
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  const auto [begin, end] = registry.by_memory.equal_range(MemoryOf(alias_));
  registry.by_memory.erase(
      std::find_if(begin, end, [&](const auto& one) { return one.second == this; }));
}

void WatchedTensor::KeepStart() {
  if (!start_) start_ = BytesOf(alias_);
}

void WatchedTensor::SetStart(std::string bytes) {
  start_ = std::move(bytes);
  stale_ = true;
}

void WatchedTensor::Suspect() {
  if (copies_before_writes) KeepStart();
  written_ = true;
}

bool WatchedTensor::WasResized() const {
  return tensor_.sizes() != alias_.sizes() || tensor_.dtype() != alias_.dtype();
}

bool WatchedTensor::WasMoved() const {
  return MemoryOf(tensor_) != MemoryOf(alias_) ||
         tensor_.storage_offset() != alias_.storage_offset() ||
         tensor_.strides() != alias_.strides() || WasResized();
}

bool WatchedTensor::WasWritten() const {
  return written_ || version_ != VersionOf(tensor_) || WasMoved();
}

bool WatchedTensor::Changed() {
  if (!WasWritten()) return false;
  if (WasResized()) return true;
  if (start_) return BytesOf(tensor_) != *start_;
  return !WasMoved() || !AsBytes(tensor_).equal(AsBytes(alias_).to(tensor_.device()));
}

void WatchedTensor::NoteBytes(std::string bytes) {
  if (WasMoved()) return;
  known_bytes_ = std::move(bytes);
  version_ = VersionOf(tensor_);
  written_ = false;
  stale_ = true;
}

void WatchedTensor::Undo() {
  const bool written = WasWritten();
  if (!written && !stale_) return;
  const c10::InferenceMode mode(alias_.is_inference());
  if (WasMoved()) tensor_.set_data(alias_);
  if (start_ && (written || known_bytes_ != start_)) {
    at::Tensor target = alias_;
    // An expanded tensor can be written only once for each element in memory.
    at::Tensor values = at::from_blob(start_->data(), alias_.sizes(), alias_.dtype());
    for (int64_t i = 0; i < alias_.dim(); ++i) {
      if (alias_.stride(i) != 0 || alias_.size(i) == 0) continue;
      target = target.narrow(i, 0, 1);
      values = values.narrow(i, 0, 1);
    }
    // CUDA has read memory that isn't pinned by the time that this returns.
    target.copy_(values, /*non_blocking=*/true);
  }
  known_bytes_.reset();
  version_ = VersionOf(tensor_);
  written_ = stale_ = false;
}

void WatchedTensor::Accept() {
  if (WasMoved()) {
    Unregister();
    Register();
  }
  start_.reset();
  known_bytes_.reset();
  version_ = VersionOf(tensor_);
  written_ = stale_ = false;
}

}  // namespace gradsum
