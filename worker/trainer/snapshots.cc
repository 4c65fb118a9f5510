#include "worker/trainer/snapshots.h"

#include <algorithm>
#include <stdexcept>

#include <ATen/ops/from_blob.h>
#include <absl/strings/str_cat.h>

#include "common/layout/stored_tensors.h"
#include "common/protocol/snapshot.h"
#include "common/tensor/dtype.h"

namespace gradsum {
namespace {

[[noreturn]] void RefuseSnapshot(const std::string& problem) {
  throw std::out_of_range("the snapshot doesn't fit this model: " + problem);
}

// Cuts the bytes of `tensors` into parts, converting one tensor at a time.
void SendBytes(const std::vector<std::pair<v1::Dtype, at::Tensor>>& tensors,
               const std::function<void(v1::SnapshotPart)>& send) {
  v1::SnapshotPart part;
  for (const auto& [dtype, tensor] : tensors) {
    if (tensor.numel() == 0) continue;
    const at::Tensor bytes = AsBytes(tensor.to(ToScalarType(dtype)));
    for (int64_t done = 0; done < bytes.numel();) {
      const auto room = static_cast<int64_t>(kSnapshotPartBytes - part.data().size());
      const at::Tensor piece = bytes.narrow(0, done, std::min(room, bytes.numel() - done)).cpu();
      part.mutable_data()->append(static_cast<const char*>(piece.const_data_ptr()), piece.nbytes());
      done += piece.numel();
      if (piece.numel() == room) send(std::exchange(part, {}));
    }
  }
  if (!part.data().empty()) send(std::move(part));
}

}  // namespace

void Snapshots::Save(const v1::SnapshotRequest& request,
                     const std::function<void(v1::SnapshotPart)>& send) {
  v1::SnapshotPart first;
  v1::SnapshotHeader& header = *first.mutable_header();
  std::vector<std::pair<v1::Dtype, at::Tensor>> tensors;
  const auto add = [&](v1::TensorSpec* entry, v1::TensorSpec spec, const at::Tensor& tensor) {
    tensors.emplace_back(spec.dtype(), tensor);
    *entry = std::move(spec);
  };
  const Replica& replica = runner_.replica();
  header.mutable_untrained_hashes()->Assign(hashes_.begin(), hashes_.end());
  for (int i = 0; i < std::ssize(hashes_); ++i) {
    const bool is_known =
        hashes_[i] != 0 && i < request.known_hashes_size() && request.known_hashes(i) == hashes_[i];
    if (!is_known) add(header.add_model(), replica.schema().untrained(i), replica.untrained()[i]);
  }
  for (int i = 0; i < replica.schema().parameters_size(); ++i) {
    add(header.add_model(), WeightsOf(replica.schema().parameters(i)),
        optimizer_ != nullptr ? optimizer_->weights(i) : replica.parameters()[i]);
  }
  if (!request.model_only()) {
    if (optimizer_ != nullptr) {
      for (auto& [spec, tensor] : optimizer_->State()) add(header.add_optimizer(), spec, tensor);
    }
    const TaskState state = runner_.workload().update().Save();
    for (size_t i = 0; i < state.tensors.size(); ++i) {
      const at::Tensor& tensor = state.tensors[i];
      v1::TensorSpec spec;
      spec.add_names(NameOfTaskTensor(i));
      spec.mutable_shape()->Assign(tensor.sizes().begin(), tensor.sizes().end());
      spec.set_dtype(ToDtype(tensor.scalar_type()));
      add(header.add_optimizer(), std::move(spec), tensor);
    }
    header.set_task_state(state.tree);
    const std::map<std::string, std::string>& attributes = runner_.state().attributes();
    header.mutable_attributes()->insert(attributes.begin(), attributes.end());
  }
  send(std::move(first));
  SendBytes(tensors, send);
}

void Snapshots::Load(const v1::SnapshotPart& part) {
  if (part.has_header()) BeginLoading(part.header());
  LoadBytes(part.data());
  if (part.has_end()) EndLoading();
}

void Snapshots::BeginLoading(const v1::SnapshotHeader& header) {
  loading_ = {header};
  const Replica& replica = runner_.replica();
  for (int i = 0; i < replica.schema().untrained_size(); ++i) {
    loading_.untrained[replica.schema().untrained(i).names(0)] = i;
  }
  for (int i = 0; i < replica.schema().parameters_size(); ++i) {
    const std::string& name = replica.schema().parameters(i).names(0);
    loading_.weights.emplace(name, replica.parameters()[i]);
    if (optimizer_ != nullptr && !optimizer_->weights(i).is_same(replica.parameters()[i])) {
      loading_.weights.emplace(name, optimizer_->weights(i));
    }
  }
  if (optimizer_ == nullptr) return;
  // A parameter that was just unfrozen has no entries.
  optimizer_->Reset();
  for (const auto& [spec, tensor] : optimizer_->State()) loading_.optimizer[spec.names(0)] = tensor;
}

void Snapshots::LoadBytes(absl::string_view bytes) {
  const v1::SnapshotHeader& header = loading_.header;
  for (int& done = loading_.done; done < header.model_size() + header.optimizer_size(); ++done) {
    const bool is_in_model = done < header.model_size();
    const v1::TensorSpec& spec =
        is_in_model ? header.model(done) : header.optimizer(done - header.model_size());
    if (spec.names().empty()) RefuseSnapshot("a tensor has no name");
    const size_t size = ByteCount(spec);
    const absl::string_view more = bytes.substr(0, size - loading_.bytes.size());
    loading_.bytes.reserve(size);
    loading_.bytes.append(more.data(), more.size());
    bytes.remove_prefix(more.size());
    if (loading_.bytes.size() < size) return;
    LoadTensor(spec, is_in_model, std::exchange(loading_.bytes, {}));
  }
  if (!bytes.empty()) RefuseSnapshot("it has more bytes than its tensors");
}

void Snapshots::LoadTensor(const v1::TensorSpec& spec, bool is_in_model, std::string bytes) {
  const std::string& name = spec.names(0);
  if (const auto untrained = is_in_model ? loading_.untrained.extract(name)
                                         : decltype(loading_.untrained)::node_type()) {
    v1::StatePiece whole;
    whole.set_tensor(untrained.mapped());
    whole.set_data(std::move(bytes));
    return runner_.state().Receive(whole);
  }
  const std::vector<int64_t> shape(spec.shape().begin(), spec.shape().end());
  const at::Tensor values = at::from_blob(bytes.data(), shape, ToScalarType(spec.dtype()));
  const auto copy_to = [&](const at::Tensor& target) {
    if (target.sizes() != values.sizes()) RefuseSnapshot("\"" + name + "\" has another shape");
    target.copy_(values);
  };
  if (is_in_model) {
    while (const auto target = loading_.weights.extract(name)) copy_to(target.mapped());
  } else if (loading_.optimizer.contains(name)) {
    copy_to(loading_.optimizer.at(name));
  } else if (name.starts_with(kTaskTensorPrefix)) {
    loading_.of_task[name] = values.clone();
  }
}

void Snapshots::EndLoading() {
  Loading loaded = std::exchange(loading_, {});
  const v1::SnapshotHeader& header = loaded.header;
  if (loaded.done < header.model_size() + header.optimizer_size() || !loaded.weights.empty() ||
      header.untrained_hashes_size() != std::ssize(hashes_)) {
    RefuseSnapshot("it is incomplete");
  }
  for (const auto& [name, index] : loaded.untrained) {
    if (hashes_[index] != 0 && hashes_[index] == header.untrained_hashes(index)) continue;
    RefuseSnapshot("it lacks \"" + name + "\"");
  }
  hashes_.assign(header.untrained_hashes().begin(), header.untrained_hashes().end());
  StateChanges attributes;
  for (const auto& [name, value] : header.attributes()) {
    v1::StateChange& change = *attributes.Add();
    change.set_attribute(name);
    change.set_data(value);
  }
  runner_.state().Commit(attributes, /*samples=*/1);
  TaskState state = {header.task_state()};
  while (const auto next = loaded.of_task.extract(NameOfTaskTensor(state.tensors.size()))) {
    state.tensors.push_back(next.mapped());
  }
  runner_.state().Keep([&] { runner_.workload().update().Load(std::move(state)); });
}

}  // namespace gradsum
