#include "worker/model/gathered.h"

#include <utility>

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "common/base/input_error.h"
#include "common/base/text.h"
#include "common/protocol/limits.h"
#include "common/tensor/dtype.h"
#include "gradsum/v1/step.pb.h"
#include "worker/task/watched_tensor.h"

namespace gradsum {
namespace {

// The widest element that can be gathered.
constexpr int64_t kAlignment = 8;

int64_t Padding(int64_t bytes) { return (kAlignment - bytes % kAlignment) % kAlignment; }

std::string Label(const std::string& name) { return "the gathered value \"" + name + '"'; }

// All that the calls of a batch must agree on.
std::string Describe(const Gathered& call, const std::string& name) {
  const auto found = call.values.find(name);
  if (found == call.values.end()) return "missing";
  if (found->second.is_list) return "a list";
  const at::Tensor& rows = found->second.tensors.at(0);
  return absl::StrCat("a ", c10::toString(rows.scalar_type()), " tensor with rows of shape [",
                      absl::StrJoin(rows.sizes().slice(1), ", "), "]");
}

void CheckJoinable(const Gathered& one, const Gathered& other) {
  for (const auto& [name, value] : one.values) {
    if (Describe(one, name) == Describe(other, name)) continue;
    throw InputError(absl::StrCat(
        Label(name), " is ", Describe(one, name), " in one call of step and ",
        Describe(other, name),
        " in another.\nFix: gather the same names and types whatever the samples are. If their "
        "shapes differ, gather a list with each sample's own tensor, without its padding"));
  }
}

}  // namespace

void CheckGathered(const Gathered& call) {
  for (const auto& [name, value] : call.values) {
    for (const at::Tensor& tensor : value.tensors) {
      if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() ||
          ToDtype(tensor.scalar_type()) == v1::DTYPE_UNSPECIFIED) {
        throw InputError(Label(name) + " holds a tensor that can't be gathered; make it dense, " +
                         "and of a usual type such as float32 or int64");
      }
    }
    const bool is_scalar = !value.is_list && value.tensors.at(0).dim() == 0;
    const int64_t rows = value.is_list ? std::ssize(value.entries)
                         : is_scalar   ? -1
                                       : value.tensors[0].size(0);
    if (rows == call.samples) continue;
    throw InputError(absl::StrCat(
        Label(name), is_scalar ? " is a scalar" : " has " + Counted(rows, "row"), " for ",
        Counted(call.samples, "sample"),
        ".\nFix: gather a tensor with one row for each sample, or a list with one entry for each. "
        "Put the views or tokens of a sample in its row, and flatten them in batch_loss"));
  }
}

void RefuseLargeGather() {
  throw InputError(absl::StrCat(
      "the values that the step gathers from one batch take more than the limit of ",
      kMaxGatherBytes >> 20,
      " MiB.\nFix: reduce each sample in step, as to its embedding or to its sums for each class, "
      "and gather only that"));
}

void CheckGatherSize(const std::vector<Gathered>& calls) {
  size_t bytes = 0;
  for (const Gathered& call : calls) {
    for (const auto& [name, value] : call.values) {
      for (const at::Tensor& tensor : value.tensors) bytes += tensor.nbytes();
      for (const std::string& entry : value.entries) bytes += entry.size();
    }
  }
  if (std::cmp_greater(bytes, kMaxGatherBytes)) RefuseLargeGather();
}

Gathered AsLeaves(const Gathered& call) {
  Gathered copy = call;
  for (auto& [name, value] : copy.values) {
    for (at::Tensor& tensor : value.tensors) {
      tensor = tensor.detach().clone().set_requires_grad(tensor.requires_grad());
    }
  }
  return copy;
}

Gathered JoinGathered(const std::vector<Gathered>& calls) {
  Gathered batch;
  const Gathered* first = nullptr;
  for (const Gathered& call : calls) {
    if (call.samples == 0) continue;
    if (first == nullptr) first = &call;
    CheckJoinable(*first, call);
    CheckJoinable(call, *first);
    batch.samples += call.samples;
    for (const auto& [name, value] : call.values) {
      GatheredValue& joined = batch.values[name];
      joined.is_list = value.is_list;
      joined.tensors.insert(joined.tensors.end(), value.tensors.begin(), value.tensors.end());
      joined.entries.insert(joined.entries.end(), value.entries.begin(), value.entries.end());
    }
  }
  for (auto& [name, value] : batch.values) {
    if (!value.is_list) {
      value.tensors = {at::cat(value.tensors)};
      continue;
    }
    // The loss may change its inputs in place, which a leaf doesn't allow.
    for (at::Tensor& tensor : value.tensors) tensor = tensor.clone();
  }
  return batch;
}

PackedCalls Pack(const std::vector<Gathered>& calls, c10::Device device) {
  const at::Tensor zeros = at::zeros({kAlignment}, at::TensorOptions(device).dtype(at::kByte));
  std::vector<at::Tensor> pieces = {zeros.narrow(0, 0, 0)};
  v1::GatheredCalls header;
  for (const Gathered& call : calls) {
    v1::GatheredCalls::Call& packed_call = *header.add_calls();
    packed_call.set_samples(call.samples);
    for (const auto& [name, value] : call.values) {
      v1::GatheredCalls::Value& packed = *packed_call.add_values();
      packed.set_name(name);
      packed.set_is_list(value.is_list);
      packed.mutable_entries()->Assign(value.entries.begin(), value.entries.end());
      for (const at::Tensor& tensor : value.tensors) {
        v1::GatheredCalls::Tensor& spec = *packed.add_tensors();
        spec.mutable_shape()->Assign(tensor.sizes().begin(), tensor.sizes().end());
        spec.set_dtype(ToDtype(tensor.scalar_type()));
        spec.set_requires_grad(tensor.requires_grad());
        spec.set_is_on_cpu(tensor.is_cpu() && !device.is_cpu());
        const int64_t padding = Padding(pieces.emplace_back(AsBytes(tensor).to(device)).numel());
        if (padding > 0) pieces.push_back(zeros.narrow(0, 0, padding));
      }
    }
  }
  return {header.SerializeAsString(), at::cat(pieces)};
}

std::vector<Gathered> Unpack(const PackedCalls& packed) {
  v1::GatheredCalls header;
  TORCH_CHECK(header.ParseFromString(packed.header), "another device's gather is damaged");
  int64_t offset = 0;
  const auto take = [&](const v1::GatheredCalls::Tensor& spec) {
    const std::vector<int64_t> shape(spec.shape().begin(), spec.shape().end());
    const c10::ScalarType type = ToScalarType(spec.dtype());
    const int64_t bytes = c10::multiply_integers(shape) * static_cast<int64_t>(elementSize(type));
    const at::Tensor tensor = packed.bytes.narrow(0, offset, bytes).view(type).view(shape);
    offset += bytes + Padding(bytes);
    return at::Tensor((spec.is_on_cpu() ? tensor.cpu() : tensor)
                          .detach()
                          .set_requires_grad(spec.requires_grad()));
  };
  std::vector<Gathered> calls;
  for (const v1::GatheredCalls::Call& packed_call : header.calls()) {
    Gathered& call = calls.emplace_back(Gathered{packed_call.samples()});
    for (const v1::GatheredCalls::Value& described : packed_call.values()) {
      GatheredValue& value = call.values[described.name()];
      value.is_list = described.is_list();
      value.entries.assign(described.entries().begin(), described.entries().end());
      for (const auto& spec : described.tensors()) value.tensors.push_back(take(spec));
    }
    if (call.samples > 0) CheckGathered(call);
  }
  return calls;
}

}  // namespace gradsum
