#include "server/coordinator/kept_store.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/layout/tensor_spec.h"
#include "common/step/protocol.h"

namespace gradsum {
namespace {

uint64_t HashOf(const v1::Description& description, int tensor) {
  return tensor < description.kept_hashes_size() ? description.kept_hashes(tensor) : 0;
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

std::shared_ptr<const std::string> Share(std::string bytes) {
  return std::make_shared<const std::string>(std::move(bytes));
}

}  // namespace

KeptStore::KeptStore(const v1::Description& source, uint64_t attempt) : upload_(attempt) {
  for (int i = 0; i < source.schema().kept_size(); ++i) {
    tensors_.push_back({.bytes = Share(""),
                        .size = static_cast<size_t>(ByteCount(source.schema().kept(i))),
                        .dtype = source.schema().kept(i).dtype(),
                        .uploaded_hash = HashOf(source, i),
                        .set_by = attempt});
  }
}

absl::Status KeptStore::Append(const v1::KeptPiece& piece) {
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
    tensor.bytes = Share(std::exchange(tensor.arriving, {}));
  }
  return absl::OkStatus();
}

bool KeptStore::Whole() const {
  return std::ranges::all_of(tensors_, [](const Tensor& t) { return t.bytes->size() == t.size; });
}

void KeptStore::Restore(const StoredCheckpoint& stored) {
  for (size_t i = 0; i < tensors_.size(); ++i) tensors_[i].bytes = stored.kept[i];
  for (const auto& [name, bytes] : stored.checkpoint.attributes()) {
    attributes_[name] = {bytes, upload_};
  }
}

void KeptStore::AddAttributesTo(v1::Checkpoint& checkpoint) const {
  for (const auto& [name, attribute] : attributes_) {
    (*checkpoint.mutable_attributes())[name] = attribute.bytes;
  }
}

KeptBytes KeptStore::Snapshot() const {
  KeptBytes bytes;
  for (const Tensor& tensor : tensors_) bytes.push_back(tensor.bytes);
  return bytes;
}

std::vector<bool> KeptStore::Unchanged() const {
  std::vector<bool> unchanged;
  unchanged.reserve(tensors_.size());
  for (const Tensor& tensor : tensors_) unchanged.push_back(tensor.set_by == upload_);
  return unchanged;
}

absl::Status KeptStore::Check(const v1::Report& report) const {
  std::map<std::string, size_t> attribute_sizes;
  for (const v1::StateChange& change : report.changes()) {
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

void KeptStore::Commit(const v1::Report& report, const KeptBytes& base) {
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
    tensor.bytes = Share(change.weighted_change().empty() ? change.data()
                                                          : add(change, report.samples(), start));
  }
}

KeptStore::Holdings KeptStore::HoldingsOf(const v1::Description& worker) const {
  Holdings holdings;
  for (const Tensor& tensor : tensors_) {
    const uint64_t hash = HashOf(worker, static_cast<int>(holdings.tensors.size()));
    holdings.tensors.push_back(hash != 0 && hash == tensor.uploaded_hash ? upload_ : 0);
  }
  return holdings;
}

std::vector<TellWorker> KeptStore::CatchUp(MemberId worker, Holdings& holdings) const {
  std::vector<TellWorker> messages;
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (std::exchange(holdings.tensors[i], tensors_[i].set_by) == tensors_[i].set_by) continue;
    messages.push_back({.worker = worker, .bytes = tensors_[i].bytes});
    messages.back().message.mutable_piece()->set_tensor(static_cast<int>(i));
  }
  for (const auto& [name, attribute] : attributes_) {
    if (std::exchange(holdings.attributes[name], attribute.set_by) == attribute.set_by) continue;
    v1::KeptPiece& piece = *messages.emplace_back(TellWorker{worker}).message.mutable_piece();
    piece.set_attribute(name);
    piece.set_data(attribute.bytes);
  }
  return messages;
}

}  // namespace gradsum
