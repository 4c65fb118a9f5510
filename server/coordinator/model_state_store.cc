#include "server/coordinator/model_state_store.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/layout/tensor_spec.h"
#include "common/protocol/limits.h"

namespace gradsum {
namespace {

uint64_t HashOf(const v1::Description& description, int tensor) {
  return tensor < description.untrained_hashes_size() ? description.untrained_hashes(tensor) : 0;
}

size_t BytesChanged(const v1::StateChange& change, v1::Dtype dtype) {
  if (change.weighted_change().empty()) return change.data().size();
  const bool averaged = dtype == v1::DTYPE_F32 || dtype == v1::DTYPE_F64;
  return averaged ? change.weighted_change_size() * ElementBytes(dtype) : std::string::npos;
}

template <typename Real>
std::string AddMeanChange(const v1::StateChange& change, int64_t samples, std::string bytes) {
  std::vector<Real> values(change.weighted_change_size());
  std::memcpy(values.data(), bytes.data(), bytes.size());
  for (int i = 0; i < change.weighted_change_size(); ++i) {
    values[i] =
        static_cast<Real>(values[i] + change.weighted_change(i) / static_cast<double>(samples));
  }
  std::memcpy(bytes.data(), values.data(), bytes.size());
  return bytes;
}

std::shared_ptr<const std::string> Immutable(std::string bytes) {
  return std::make_shared<const std::string>(std::move(bytes));
}

}  // namespace

ModelStateStore::ModelStateStore(const v1::Description& source, uint64_t attempt)
    : upload_(attempt) {
  for (int i = 0; i < source.schema().untrained_size(); ++i) {
    tensors_.push_back({.bytes = Immutable(""),
                        .size = static_cast<size_t>(ByteCount(source.schema().untrained(i))),
                        .dtype = source.schema().untrained(i).dtype(),
                        .uploaded_hash = HashOf(source, i),
                        .set_by = attempt});
  }
}

absl::Status ModelStateStore::Append(const v1::StatePiece& piece) {
  if (piece.tensor() < 0 || std::cmp_greater_equal(piece.tensor(), tensors_.size())) {
    return absl::OutOfRangeError("it uploaded an unknown tensor");
  }
  Tensor& tensor = tensors_[piece.tensor()];
  if (std::cmp_not_equal(piece.offset(), tensor.arriving.size()) ||
      piece.data().size() > tensor.size - tensor.arriving.size()) {
    return absl::OutOfRangeError("it uploaded a piece that doesn't fit its tensor");
  }
  // A string that grows holds its bytes twice while it moves. The cap is against an absurd size.
  tensor.arriving.reserve(std::min(tensor.size, size_t{1} << 32));
  tensor.arriving += piece.data();
  if (tensor.arriving.size() == tensor.size) {
    tensor.bytes = Immutable(std::exchange(tensor.arriving, {}));
  }
  return absl::OkStatus();
}

bool ModelStateStore::Whole() const {
  return std::ranges::all_of(tensors_, [](const Tensor& t) { return t.bytes->size() == t.size; });
}

void ModelStateStore::Restore(const StoredCheckpoint& stored) {
  for (size_t i = 0; i < tensors_.size(); ++i) tensors_[i].bytes = stored.untrained[i];
  for (const auto& [name, bytes] : stored.checkpoint.attributes()) {
    attributes_[name] = {bytes, upload_};
  }
}

void ModelStateStore::AddAttributesTo(v1::Checkpoint& checkpoint) const {
  for (const auto& [name, attribute] : attributes_) {
    (*checkpoint.mutable_attributes())[name] = attribute.bytes;
  }
}

UntrainedBytes ModelStateStore::Snapshot() const {
  UntrainedBytes bytes;
  for (const Tensor& tensor : tensors_) bytes.push_back(tensor.bytes);
  return bytes;
}

std::vector<bool> ModelStateStore::Unchanged() const {
  std::vector<bool> unchanged;
  unchanged.reserve(tensors_.size());
  for (const Tensor& tensor : tensors_) unchanged.push_back(tensor.set_by == upload_);
  return unchanged;
}

absl::Status ModelStateStore::Check(const v1::Report& report) const {
  std::map<std::string, size_t> attribute_sizes;
  for (const v1::StateChange& change : report.changes()) {
    if (change.is_parameter() && !change.attribute().empty()) continue;
    if (!change.attribute().empty()) {
      attribute_sizes[change.attribute()] = change.data().size();
    } else if (change.tensor() < 0 || std::cmp_greater_equal(change.tensor(), tensors_.size()) ||
               BytesChanged(change, tensors_[change.tensor()].dtype) !=
                   tensors_[change.tensor()].size) {
      return absl::OutOfRangeError("it reported a buffer that the model doesn't have");
    }
  }
  if (attribute_sizes.empty()) return absl::OkStatus();
  for (const auto& [name, old] : attributes_) attribute_sizes.emplace(name, old.bytes.size());
  size_t bytes = 0;
  for (const auto& [name, size] : attribute_sizes) bytes += name.size() + size;
  // Devices keep to the limit itself, but each knows only the names that it has been sent.
  if (bytes <= 2 * kMaxAttributeBytes) return absl::OkStatus();
  return absl::OutOfRangeError("it reported more attributes than there is room for");
}

void ModelStateStore::Commit(const v1::Report& report, const UntrainedBytes& base) {
  for (const v1::StateChange& change : report.changes()) {
    if (change.differs() && change.may_differ()) continue;
    if (!change.attribute().empty()) {
      attributes_[change.attribute()] = {change.data(), report.attempt()};
      continue;
    }
    Tensor& tensor = tensors_[change.tensor()];
    const auto add = tensor.dtype == v1::DTYPE_F32 ? AddMeanChange<float> : AddMeanChange<double>;
    const std::string& start = base.empty() ? *tensor.bytes : *base[change.tensor()];
    tensor.set_by = report.attempt();
    tensor.bytes = Immutable(
        change.weighted_change().empty() ? change.data() : add(change, report.samples(), start));
  }
}

ModelStateStore::Versions ModelStateStore::VersionsOf(const v1::Description& worker) const {
  Versions versions;
  for (const Tensor& tensor : tensors_) {
    const uint64_t hash = HashOf(worker, static_cast<int>(versions.tensors.size()));
    versions.tensors.push_back(hash != 0 && hash == tensor.uploaded_hash ? upload_ : 0);
  }
  return versions;
}

void ModelStateStore::CatchUp(MemberId worker, Versions& versions, Outbox& out) const {
  TellWorker tell = {.worker = worker};
  for (int i = 0; i < std::ssize(tensors_); ++i) {
    if (std::exchange(versions.tensors[i], tensors_[i].set_by) == tensors_[i].set_by) continue;
    tell.tensors.emplace_back(i, tensors_[i].bytes);
  }
  for (const auto& [name, attribute] : attributes_) {
    if (std::exchange(versions.attributes[name], attribute.set_by) == attribute.set_by) continue;
    v1::StatePiece& piece = *tell.message.mutable_state()->add_pieces();
    piece.set_attribute(name);
    piece.set_data(attribute.bytes);
  }
  if (!tell.tensors.empty() || tell.message.has_state()) out.Add(std::move(tell));
}

}  // namespace gradsum
