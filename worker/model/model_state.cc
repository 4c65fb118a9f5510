#include "worker/model/model_state.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <absl/strings/str_cat.h>

#include "common/base/input_error.h"
#include "common/protocol/limits.h"
#include "common/rpc/channel.h"
#include "common/tensor/dtype.h"

namespace gradsum {
namespace {

// The rest of the report needs room too.
constexpr size_t kMostChangedBytes = kMaxMessageBytes - (1 << 20);

// A plain loop, since a GPU stands idle meanwhile, and a model may have hundreds of small buffers.
template <typename Real>
void SetWeightedChange(v1::StateChange& change, const std::string& before, const std::string& after,
                       int64_t samples) {
  const auto* from = reinterpret_cast<const Real*>(before.data());
  const auto* to = reinterpret_cast<const Real*>(after.data());
  const auto count = static_cast<int>(after.size() / sizeof(Real));
  change.mutable_weighted_change()->Resize(count, 0);
  double* weighted = change.mutable_weighted_change()->mutable_data();
  for (int i = 0; i < count; ++i) {
    weighted[i] = (double{to[i]} - from[i]) * static_cast<double>(samples);
  }
}

std::string WithChange(const at::Tensor& like, std::string bytes, const v1::StateChange& change) {
  if (change.weighted_change().empty()) return change.data();
  return BytesOf(
      at::from_blob(const_cast<double*>(change.weighted_change().data()), like.sizes(), at::kDouble)
          .add(at::from_blob(bytes.data(), like.sizes(), like.dtype()))
          .to(like.scalar_type()));
}

}  // namespace

ModelState::ModelState(Workload& workload, const Replica& replica, bool averages_statistics)
    : workload_(workload) {
  workload_.OnStateWritten();
  workload_.SetMode(mode_);
  const auto add_flag = [&](const std::string& name, const at::Tensor& parameter, bool frozen) {
    const bool on = parameter.requires_grad();
    flags_[name + ".requires_grad"] = {parameter, on, on, frozen ? name : ""};
  };
  for (const at::Tensor& tensor : replica.untrained()) {
    Untrained& untrained = untrained_.emplace_back(tensor);
    untrained.name = replica.NameOf(tensor);
    untrained.is_buffer = std::cmp_less_equal(untrained_.size(), replica.buffers());
    untrained.is_statistic =
        averages_statistics &&
        (untrained.name.ends_with("running_mean") || untrained.name.ends_with("running_var")) &&
        (tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble);
    untrained.counts_batches =
        averages_statistics && untrained.name.ends_with("num_batches_tracked");
    if (untrained.is_buffer) untrained.watched.KeepStart();
    if (!untrained.is_buffer) add_flag(untrained.name, tensor, /*frozen=*/true);
  }
  for (const at::Tensor& parameter : replica.trained()) {
    trained_.emplace_back(parameter);
    add_flag(trained_names_.emplace_back(replica.NameOf(parameter)), parameter, /*frozen=*/false);
  }
  for (const Workload::Entry& table : replica.tables()) {
    if (!table.tensor.requires_grad()) add_flag(table.name, table.tensor, /*frozen=*/true);
  }
}

void ModelState::Receive(const v1::StatePiece& piece) {
  if (!piece.attribute().empty()) {
    committed_attributes_[piece.attribute()] = piece.data();
    outdated_attributes_.insert(piece.attribute());
    return;
  }
  Untrained& untrained = untrained_.at(piece.tensor());
  // The end of an incarnation may have cut the last tensor short.
  if (piece.offset() == 0) arriving_.clear();
  arriving_ += piece.data();
  if (arriving_.size() < untrained.watched.tensor().nbytes()) return;
  if (arriving_.size() > untrained.watched.tensor().nbytes()) {
    throw std::out_of_range("the server sent more bytes than a tensor has");
  }
  untrained.committed.reset();
  untrained.watched.SetStart(std::exchange(arriving_, {}));
  if (untrained.is_buffer || untrained.is_live) return;
  untrained.watched.Undo();
  untrained.watched.Accept();
}

void ModelState::RunAhead(const StateChanges& changes) {
  for (Untrained& untrained : untrained_) {
    if (untrained.committed) untrained.watched.SetStart(*untrained.committed);
    untrained.committed.reset();
  }
  for (const auto& [name, value] : std::exchange(attributes_ahead_, {})) {
    outdated_attributes_.insert(name);
  }
  for (const v1::StateChange& change : changes) {
    if (!change.attribute().empty()) {
      attributes_ahead_[change.attribute()] = change.data();
      outdated_attributes_.insert(change.attribute());
      continue;
    }
    Untrained& untrained = untrained_.at(change.tensor());
    untrained.is_live = true;
    untrained.watched.KeepStart();
    const std::string& committed =
        untrained.committed.emplace(untrained.watched.start().value_or(""));
    untrained.watched.SetStart(WithChange(untrained.watched.tensor(), committed, change));
  }
  // Now, since the task's other methods may read the attributes.
  ApplyAttributes();
}

void ModelState::Begin(Mode mode, const std::optional<Carry>& carry) {
  if (carry && attributes_marked_) {
    std::set<std::string> carried = carry->attributes;
    if (mode_ == Mode::kEval) {
      carried.insert(eval_mode_attributes_.begin(), eval_mode_attributes_.end());
    }
    workload_.attributes().Undo(carried);
    if (!carry->tensors && mode_ != Mode::kEval) UndoTensors();
  } else {
    UndoAttributes();
    UndoTensors();
    workload_.attributes().Mark();
    attributes_marked_ = true;
  }
  // The trained parameters have been given new weights since the last call.
  for (WatchedTensor& parameter : trained_) parameter.Accept();
  SwitchTo(mode);
  for (Untrained& untrained : untrained_) {
    if (untrained.is_live && mode != Mode::kEval) untrained.watched.Suspect();
  }
}

// A model's train() and eval() may change its state too, as when they fold an adapter into a
// weight.
void ModelState::SwitchTo(Mode mode) {
  if (std::exchange(mode_, mode) == mode) return;
  workload_.SetMode(mode);
  if (mode != Mode::kEval) return;
  eval_mode_attributes_.clear();
  for (const AttributeChange& change : workload_.attributes().Changes()) {
    eval_mode_attributes_.insert(change.name);
  }
  eval_mode_changes_state_ =
      !eval_mode_attributes_.empty() || std::ranges::any_of(trained_, &WatchedTensor::WasWritten);
  std::vector<int> written;
  size_t bytes = 0;
  for (int i = 0; i < std::ssize(untrained_); ++i) {
    if (!untrained_[i].watched.WasWritten()) continue;
    written.push_back(i);
    bytes += untrained_[i].watched.tensor().nbytes();
    eval_mode_changes_state_ = true;
  }
  eval_mode_changes_.Clear();
  if (bytes < kMostChangedBytes) ReadChanges(written, /*samples=*/0, eval_mode_changes_);
}

void ModelState::ApplyAttributes() {
  for (const std::string& name : std::exchange(outdated_attributes_, {})) {
    std::optional<std::string> value;
    if (committed_attributes_.contains(name)) value = committed_attributes_.at(name);
    if (attributes_ahead_.contains(name)) value = attributes_ahead_.at(name);
    if (!IsFlag(name)) {
      workload_.attributes().Set(name, value);
      continue;
    }
    Flag& flag = flags_.at(name);
    flag.committed = value ? *value == "true" : flag.at_first;
    flag.parameter.set_requires_grad(flag.committed);
  }
}

std::vector<AttributeChange> ModelState::End() {
  std::vector<AttributeChange> changes = workload_.attributes().Changes();
  unfrozen_.clear();
  if (mode_ == Mode::kEval) {
    std::erase_if(changes,
                  [&](const auto& one) { return eval_mode_attributes_.contains(one.name); });
  } else {
    CheckWrites();
  }
  AddFlagChanges(changes);
  return changes;
}

void ModelState::CheckWrites() {
  for (size_t i = 0; i < trained_.size(); ++i) {
    if (!trained_[i].Changed()) continue;
    throw InputError(absl::StrCat(
        "the step changes the trained parameter \"", trained_names_[i],
        "\" in place, as a clamp or an embedding's max_norm does, but only the optimizer on the "
        "servers can change it.\n"
        "Fix: compute the constrained value under another name, as in F.linear(x, "
        "weight.clamp(-c, c)). Initialize it in model(), and if it is not meant to be trained, "
        "call requires_grad_(False) on it there"));
  }
  for (Untrained& untrained : untrained_) {
    WatchedTensor& watched = untrained.watched;
    if (!watched.WasWritten()) continue;
    if (watched.WasResized()) {
      throw InputError(absl::StrCat(
          "the step changes the shape or type of \"", untrained.name,
          "\", which checkpoints hold at a fixed size.\n"
          "Fix: register a cache with persistent=False. Calibrate a quantization observer in "
          "model(), and then disable it"));
    }
    if (!watched.start() && !watched.WasMoved()) {
      throw InputError(absl::StrCat("compiled code changes the frozen parameter \"", untrained.name,
                                    "\" in some steps only, which gradsum can't undo.\n"
                                    "Fix: make it a buffer, or change it outside torch.compile"));
    }
    watched.Suspect();
    untrained.is_live = true;
  }
}

void ModelState::AddFlagChanges(std::vector<AttributeChange>& changes) {
  for (const auto& [name, flag] : flags_) {
    const bool on = flag.parameter.requires_grad();
    if (on != flag.committed) {
      changes.push_back({.name = name, .value = on ? "true" : "false", .is_plain = true});
    }
    if (!on || flag.frozen_name.empty()) continue;
    if (std::ranges::count(untrained_, flag.frozen_name, &Untrained::name) == 0) {
      throw InputError("the step unfreezes the table \"" + flag.frozen_name +
                       "\"; leave it trainable in model(), and freeze it in the first steps");
    }
    unfrozen_.push_back(flag.frozen_name);
  }
}

void ModelState::UndoAttributes() {
  if (!std::exchange(attributes_marked_, false)) return;
  // Let the model's own train() undo eval() first, since train() may depend on the mode it finds.
  if (mode_ == Mode::kEval && eval_mode_changes_state_) SwitchTo(Mode::kTrain);
  workload_.attributes().Undo({});
  for (const auto& [name, flag] : flags_) {
    if (flag.parameter.requires_grad() != flag.committed) {
      flag.parameter.set_requires_grad(flag.committed);
    }
  }
  for (WatchedTensor& parameter : trained_) {
    if (parameter.Changed()) parameter.Undo();
  }
}

void ModelState::UndoTensors() {
  for (Untrained& untrained : untrained_) {
    untrained.watched.Undo();
    if (!untrained.is_buffer && !untrained.is_live) untrained.watched.Accept();
  }
  workload_.OnStateWritten();
}

void ModelState::Rest() {
  const WatchedTensor::Scope watching;
  Begin(Mode::kTrain);
  UndoAttributes();
  UndoTensors();
}

void ModelState::AddTensorChanges(v1::Report& report, int64_t samples, bool thorough) {
  std::vector<int> written;
  for (int i = 0; i < std::ssize(untrained_); ++i) {
    if (untrained_[i].is_live || (thorough && untrained_[i].is_buffer)) written.push_back(i);
  }
  ReadChanges(written, samples, *report.mutable_changes());
  for (const v1::StateChange& change : report.changes()) {
    if (change.attribute().empty()) untrained_[change.tensor()].is_live = true;
  }
}

void ModelState::ReadChanges(const std::vector<int>& tensors, int64_t samples,
                             StateChanges& changes) {
  if (tensors.empty()) return;
  // Joined first, so that a GPU is waited for once.
  std::vector<at::Tensor> parts;
  parts.reserve(tensors.size());
  for (const int i : tensors) parts.push_back(AsBytes(untrained_[i].watched.tensor()));
  const std::string all = BytesOf(at::cat(parts));
  size_t offset = 0;
  for (const int i : tensors) {
    Untrained& untrained = untrained_[i];
    const at::Tensor& tensor = untrained.watched.tensor();
    std::string bytes = all.substr(offset, tensor.nbytes());
    offset += bytes.size();
    untrained.watched.KeepStart();
    const std::optional<std::string>& start = untrained.watched.start();
    if (start && bytes != *start && (!untrained.is_statistic || samples != 0)) {
      v1::StateChange& change = *changes.Add();
      change.set_tensor(i);
      change.set_dtype(ToDtype(tensor.scalar_type()));
      change.set_counts_batches(untrained.counts_batches);
      if (!untrained.is_statistic) {
        change.set_data(bytes);
      } else if (tensor.scalar_type() == at::kFloat) {
        SetWeightedChange<float>(change, *start, bytes, samples);
      } else {
        SetWeightedChange<double>(change, *start, bytes, samples);
      }
    }
    untrained.watched.NoteBytes(std::move(bytes));
  }
}

void ModelState::CheckSize(const v1::Report& report) const {
  if (report.changes().empty()) return;
  std::map<std::string, size_t> attributes;
  for (const auto& [name, value] : committed_attributes_) attributes[name] = value.size();
  for (const v1::StateChange& change : report.changes()) {
    if (!change.attribute().empty()) attributes[change.attribute()] = change.data().size();
  }
  size_t bytes = 0;
  for (const auto& [name, size] : attributes) bytes += size;
  if (bytes > kMaxAttributeBytes) {
    const auto largest =
        std::ranges::max_element(attributes, {}, [](auto& one) { return one.second; });
    throw InputError(absl::StrCat("the step keeps ", bytes >> 20, " MiB of state outside the ",
                                  "state_dict, but the limit is ", kMaxAttributeBytes >> 20,
                                  " MiB. The largest is \"", largest->first,
                                  "\"; make it a persistent buffer"));
  }
  bytes = report.ByteSizeLong();
  const auto largest =
      std::ranges::max_element(report.changes(), {}, &v1::StateChange::ByteSizeLong);
  if (bytes <= kMostChangedBytes || !largest->attribute().empty()) return;
  throw InputError(absl::StrCat("the step changes buffers or frozen parameters that take ",
                                bytes >> 20, " MiB to send, but the limit is ",
                                kMostChangedBytes >> 20, " MiB a step. The largest is \"",
                                untrained_[largest->tensor()].name,
                                "\"; make it smaller, or update a part of them in each step"));
}

}  // namespace gradsum
