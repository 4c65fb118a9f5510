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

void SetStart(WatchedTensor& watched, std::string bytes) {
  if (bytes.size() != watched.tensor().nbytes()) {
    throw std::out_of_range("the server sent a change that doesn't fit its tensor");
  }
  watched.SetStart(std::move(bytes));
}

std::string Resized(const char* who, const std::string& name) {
  return absl::StrCat(who, " changes the shape or type of \"", name,
                      "\", which checkpoints hold at a fixed size.\n"
                      "Fix: register a cache with persistent=False. Calibrate a quantization "
                      "observer in model(), and then disable it");
}

void CheckUndoable(const WatchedTensor& watched, const std::string& name) {
  if (watched.WasResized()) throw InputError(Resized("the step", name));
  if (watched.start() || watched.WasMoved()) return;
  throw InputError(absl::StrCat("compiled code changes the parameter \"", name,
                                "\" in some steps only, which gradsum can't undo.\n"
                                "Fix: make it a buffer, or change it outside torch.compile"));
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
    Trained& trained = trained_.emplace_back(parameter);
    trained.name = replica.NameOf(parameter);
    trained.is_table = trained_.size() > replica.parameters().size();
    add_flag(trained.name, parameter, /*frozen=*/false);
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

void ModelState::Commit(const StateChanges& changes, int64_t samples) {
  for (v1::StateChange change : changes) {
    if (change.differs() && change.may_differ()) continue;
    if (change.is_parameter()) {
      const auto trained = std::ranges::find(trained_, change.attribute(), &Trained::name);
      if (trained == trained_.end()) throw std::out_of_range("the server named no known parameter");
      trained->watched.Accept();
      SetStart(trained->watched, change.data());
      trained->watched.Undo();
    } else if (!change.attribute().empty()) {
      committed_attributes_[change.attribute()] = change.data();
      outdated_attributes_.insert(change.attribute());
    } else {
      Untrained& untrained = untrained_.at(change.tensor());
      WatchedTensor& watched = untrained.watched;
      untrained.is_live = true;
      watched.KeepStart();
      for (double& value : *change.mutable_weighted_change()) value /= static_cast<double>(samples);
      SetStart(watched, WithChange(watched.tensor(), watched.start().value_or(""), change));
    }
  }
  ApplyAttributes();
  UndoTensors();
}

std::vector<int> ModelState::Keep(absl::FunctionRef<void()> change) {
  for (Trained& trained : trained_) trained.watched.Accept();
  {
    const WatchedTensor::Scope noticing(/*copies=*/false);
    change();
  }
  for (const Trained& trained : trained_) {
    if (trained.watched.WasResized()) throw InputError(Resized("a hook", trained.name));
    if (!trained.is_table || !trained.watched.WasWritten()) continue;
    throw InputError("a hook changes the table \"" + trained.name +
                     "\", which only the shards can change.\nFix: give its embedding sparse=False");
  }
  std::vector<int> written;
  for (int i = 0; i < std::ssize(untrained_); ++i) {
    Untrained& untrained = untrained_[i];
    // NumPy can write to a buffer unseen, and a later Undo must not take that back.
    const at::Tensor& tensor = untrained.watched.tensor();
    const bool was_written =
        untrained.watched.WasWritten() ||
        (untrained.is_buffer && tensor.is_cpu() && untrained.watched.start() != BytesOf(tensor));
    if (!was_written) continue;
    if (untrained.watched.WasResized()) throw InputError(Resized("a hook", untrained.name));
    written.push_back(i);
    untrained.watched.Accept();
    if (untrained.is_buffer) untrained.watched.KeepStart();
  }
  for (auto& [name, flag] : flags_) {
    const bool on = flag.parameter.requires_grad();
    if (std::exchange(flag.committed, on) != on) {
      committed_attributes_[name] = on ? "true" : "false";
    }
  }
  return written;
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
  for (Trained& trained : trained_) {
    trained.watched.Accept();
    if (trained.is_live) trained.watched.Suspect();
  }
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
      !eval_mode_attributes_.empty() ||
      std::ranges::any_of(trained_, [](Trained& one) { return one.watched.Changed(); });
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
  parameter_changes_.Clear();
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
  for (Trained& trained : trained_) {
    if (!trained.watched.Changed()) continue;
    if (trained.is_table) {
      throw InputError(absl::StrCat(
          "the step changes the table \"", trained.name,
          "\" in place, as a clamp or an embedding's max_norm does, but only the shards can change "
          "it.\nFix: constrain the rows that were looked up, under another name"));
    }
    CheckUndoable(trained.watched, trained.name);
    trained.is_live = true;
    v1::StateChange& change = *parameter_changes_.Add();
    change.set_is_parameter(true);
    change.set_attribute(trained.name);
    change.set_dtype(ToDtype(trained.watched.tensor().scalar_type()));
    change.set_data(BytesOf(trained.watched.tensor()));
  }
  for (Untrained& untrained : untrained_) {
    WatchedTensor& watched = untrained.watched;
    if (!watched.WasWritten()) continue;
    CheckUndoable(watched, untrained.name);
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
  for (Trained& trained : trained_) {
    if (trained.watched.Changed()) trained.watched.Undo();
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
  for (v1::StateChange& change : std::exchange(parameter_changes_, {})) {
    *report.add_changes() = std::move(change);
  }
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
    if (IsAttribute(change)) attributes[change.attribute()] = change.data().size();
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
  if (bytes <= kMostChangedBytes || IsAttribute(*largest)) return;
  throw InputError(absl::StrCat(
      "the step changes buffers or parameters that take ", bytes >> 20,
      " MiB to send, but the limit is ", kMostChangedBytes >> 20, " MiB a step. The largest is \"",
      largest->is_parameter() ? largest->attribute() : untrained_[largest->tensor()].name,
      "\"; make the change in the task's after_update, which sends nothing"));
}

}  // namespace gradsum
