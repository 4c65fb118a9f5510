#include <limits>
#include <optional>
#include <tuple>

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_coalesced_native.h>
#include <ATen/ops/_indices_native.h>
#include <ATen/ops/_nnz_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors_native.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_native.h>
#include <ATen/ops/_values_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/copy_sparse_to_sparse_native.h>
#include <ATen/ops/dense_dim_native.h>
#include <ATen/ops/indices_native.h>
#include <ATen/ops/is_coalesced_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/sparse_dim_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/values_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "tests/gpu/simulator/host_views.h"
#include "tests/gpu/simulator/kernels.h"
#include "tests/gpu/simulator/memory.h"

namespace gradsum::simulator {
namespace {

using at::Tensor;
using c10::DispatchKey;
using std::optional;

constexpr c10::DispatchKeySet kKeys(DispatchKey::PrivateUse1);

Tensor Empty(at::IntArrayRef size, optional<at::ScalarType> type, optional<at::Layout> /*layout*/,
             optional<at::Device> device, optional<bool> /*pin*/,
             optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, DeviceAllocator(), kKeys, c10::dtype_or_default(type),
                                   format);
}

Tensor EmptyStrided(at::IntArrayRef size, at::IntArrayRef stride, optional<at::ScalarType> type,
                    optional<at::Layout> /*layout*/, optional<at::Device> device,
                    optional<bool> /*pin*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, DeviceAllocator(), kKeys,
                                           c10::dtype_or_default(type));
}

Tensor& SetStorage(Tensor& self, at::Storage storage, int64_t offset, at::IntArrayRef size,
                   at::IntArrayRef stride) {
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  if (!stride.empty()) self.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride);
  return self;
}

Tensor Copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  const c10::Device device = to.is_cpu() ? from.device() : to.device();
  const Work work = Enqueue(CurrentStream(device));
  if (const auto lock = Lock(); from.is_cpu() || to.is_cpu()) {
    Traffic& traffic = TrafficSoFar();
    (to.is_cpu() ? traffic.bytes_to_host : traffic.bytes_to_device) +=
        static_cast<int64_t>(to.nbytes());
  }
  HostViews views(device);
  const auto on_host = [&](const Tensor& tensor, Access access) {
    if (tensor.is_cpu()) return tensor;
    Touch(tensor, access, work, "a copy");
    return views.ViewOf(tensor);
  };
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Tensor source = on_host(from, Access::kRead);
  if (non_blocking && to.is_cpu() && IsPinned(to.const_data_ptr())) {
    // The host reads its memory with no operator that could check it. So the memory holds nonsense
    // until the host has waited.
    const Tensor target = to.variable_data();
    target.fill_(target.is_floating_point() ? std::numeric_limits<double>::quiet_NaN() : 127);
    OnCompletion(work, [target, values = source.clone()] {
      const at::AutoDispatchBelowADInplaceOrView also_below_autograd;
      if (IsPinned(target.const_data_ptr())) target.copy_(values);
    });
    return to;
  }
  on_host(to, Access::kWrite).copy_(source);
  if (to.is_cpu() || (from.is_cpu() && !non_blocking)) work.stream.synchronize();
  return to;
}

void RecordStreamOf(Tensor& self, c10::Stream stream) {
  RecordStream(self.storage().data(), stream);
}

// As with CUDA, moving a module to the device keeps its parameters' identity.
bool MayReplaceData(const Tensor& self, const Tensor& from) {
  return self.layout() == from.layout();
}

Tensor Biased(const Tensor& gates, const optional<Tensor>& bias) {
  return bias && bias->defined() ? gates.add(*bias) : gates;
}

// LibTorch expects these two of a GPU, and has them for no CPU. Autograd sees through them.
std::tuple<Tensor, Tensor, Tensor> LstmCell(const Tensor& input, const Tensor& hidden,
                                            const Tensor& cell, const optional<Tensor>& input_bias,
                                            const optional<Tensor>& hidden_bias) {
  const auto gates = Biased(input, input_bias).add(Biased(hidden, hidden_bias)).chunk(4, 1);
  const Tensor next = gates[1].sigmoid().mul(cell).add(gates[0].sigmoid().mul(gates[2].tanh()));
  return {gates[3].sigmoid().mul(next.tanh()), next, Tensor()};
}

std::tuple<Tensor, Tensor> GruCell(const Tensor& input, const Tensor& hidden, const Tensor& state,
                                   const optional<Tensor>& input_bias,
                                   const optional<Tensor>& hidden_bias) {
  const auto x = Biased(input, input_bias).chunk(3, 1);
  const auto h = Biased(hidden, hidden_bias).chunk(3, 1);
  const Tensor candidate = x[2].add(x[0].add(h[0]).sigmoid().mul(h[2])).tanh();
  return {state.sub(candidate).mul(x[1].add(h[1]).sigmoid()).add(candidate), Tensor()};
}

torch::Library& LibraryFor(DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
}

}  // namespace

void RegisterTensorOperators() {
  namespace native = at::native;
  LibraryFor(DispatchKey::PrivateUse1)
      .impl("empty.memory_format", Empty)
      .impl("empty_strided", EmptyStrided)
      .impl("_copy_from", Copy)
      .impl("record_stream", RecordStreamOf)
      .impl("as_strided", native::as_strided_tensorimpl)
      .impl("view", native::view)
      .impl("_reshape_alias", native::_reshape_alias)
      .impl("unfold", native::unfold)
      .impl("view_as_real", native::view_as_real)
      .impl("view_as_complex", native::view_as_complex)
      .impl("is_set_to", native::is_set_to)
      .impl("set_.source_Tensor", native::set_tensor_)
      .impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(native::set_))
      .impl("set_.source_Storage_storage_offset", SetStorage);
  LibraryFor(DispatchKey::SparsePrivateUse1)
      .impl("_sparse_coo_tensor_with_dims", native::new_with_dims_sparse)
      .impl("_sparse_coo_tensor_with_dims_and_tensors",
            native::new_with_dims_and_tensor_sparse_symint)
      .impl("copy_", native::copy_sparse_wrapper_)
      .impl("copy_sparse_to_sparse_", native::copy_sparse_)
      .impl("_indices", native::_indices_sparse)
      .impl("_values", native::_values_sparse)
      .impl("indices", native::indices_sparse)
      .impl("values", native::values_sparse)
      .impl("_nnz", native::_nnz_sparse)
      .impl("sparse_dim", native::sparse_dim_sparse)
      .impl("dense_dim", native::dense_dim_sparse)
      .impl("is_coalesced", native::is_coalesced_sparse)
      .impl("_coalesced_", native::_coalesced_sparse_);
  // These keys would resolve a lazy conjugate or negative with a copy, and so call it without end.
  for (const DispatchKey key : {DispatchKey::Conjugate, DispatchKey::Negative}) {
    LibraryFor(key).impl("_copy_from", torch::CppFunction::makeFallthrough());
  }
  for (const DispatchKey key : {DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1}) {
    LibraryFor(key)
        .impl("_thnn_fused_lstm_cell", LstmCell)
        .impl("_thnn_fused_gru_cell", GruCell)
        .impl("_has_compatible_shallow_copy_type", MayReplaceData);
  }
}

}  // namespace gradsum::simulator
