#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>

#include "common/protocol/state_changes.h"
#include "gradsum/v1/step.pb.h"
#include "worker/model/replica.h"
#include "worker/task/watched_tensor.h"

namespace gradsum {

// Starts every call of the step from the state that the coordinator has committed, and sees what
// the call changes: tensors of the state_dict, requires_grad flags, and the task's attributes. A
// change lasts only if the coordinator sends it back. Throws.
class ModelState {
 public:
  using Mode = Workload::Mode;

  // For an experiment: what a call takes over from the one before it, though nothing has committed.
  struct Carry {
    std::set<std::string> attributes;
    bool tensors = false;
  };

  // With `averages_statistics`, the calls' running statistics are averaged instead of compared.
  ModelState(Workload& workload, const Replica& replica, bool averages_statistics);

  // Takes the next piece of a committed value.
  void Receive(const v1::StatePiece& piece);
  // Call it at the start of each attempt. Until the next attempt, the committed values plus
  // `changes` count as committed.
  void RunAhead(const StateChanges& changes);

  // Where the optimizer runs on the devices: commits the sum of the changes of `samples` samples.
  void Commit(const StateChanges& changes, int64_t samples);
  // Commits whatever `change` does to tensors and flags. Returns which untrained tensors it wrote.
  std::vector<int> Keep(absl::FunctionRef<void()> change);
  const std::map<std::string, std::string>& attributes() const { return committed_attributes_; }

  // A call of the step lies between Begin and End, under a WatchedTensor::Scope. End throws for a
  // change that can never commit.
  void Begin(Mode mode, const std::optional<Carry>& carry = std::nullopt);
  std::vector<AttributeChange> End();
  // Undoes the call's changes to all but the untrained tensors, which AddTensorChanges has yet to
  // read.
  void UndoAttributes();
  // Undoes all changes, and puts the model back in training mode. Call it before loading weights.
  void Rest();

  // Adds how the last call left the tensors, as a call on `samples` samples. With
  // `thorough`, every buffer is read, since code outside LibTorch may write to one. Calls nothing
  // of the task's.
  void AddTensorChanges(v1::Report& report, int64_t samples, bool thorough = false);
  // Whether any call in training has written to an untrained tensor.
  bool ChangesUntrainedTensors() const {
    return std::ranges::any_of(untrained_, &Untrained::is_live);
  }
  // What the model's eval() last did to the untrained tensors. Empty if too large to send.
  const StateChanges& eval_mode_changes() const { return eval_mode_changes_; }
  // Throws if the changes in `report` are too large to be committed.
  void CheckSize(const v1::Report& report) const;

  // The parameters that the last call wanted gradients for, though the shards don't hold them.
  const std::vector<std::string>& unfrozen() const { return unfrozen_; }
  // Whether `name` is that of a requires_grad flag, which is state whatever it does.
  bool IsFlag(const std::string& name) const { return flags_.contains(name); }

 private:
  struct Untrained {
    explicit Untrained(at::Tensor tensor) : watched(std::move(tensor)) {}

    WatchedTensor watched;
    std::string name;
    bool is_buffer = false;
    bool is_statistic = false;
    bool counts_batches = false;
    // A step has written to the tensor. Compiled code may do so again unseen, so always read it.
    bool is_live = false;
    // The committed bytes. Set only while RunAhead has moved the watched tensor's start past them.
    std::optional<std::string> committed;
  };
  struct Trained {
    explicit Trained(at::Tensor tensor) : watched(std::move(tensor)) {}

    WatchedTensor watched;
    std::string name;
    bool is_table = false;
    // As for an untrained tensor.
    bool is_live = false;
  };

  struct Flag {
    at::Tensor parameter;
    bool at_first = false;
    bool committed = false;
    // The parameter's name, if the shards don't train the parameter.
    std::string frozen_name;
  };

  void UndoTensors();
  void SwitchTo(Mode mode);
  void ApplyAttributes();
  void CheckWrites();
  void AddFlagChanges(std::vector<AttributeChange>& changes);
  void ReadChanges(const std::vector<int>& tensors, int64_t samples, StateChanges& changes);

  Workload& workload_;
  std::deque<Untrained> untrained_;
  std::deque<Trained> trained_;
  // Read at once, since UndoAttributes undoes them.
  StateChanges parameter_changes_;
  std::map<std::string, Flag> flags_;
  std::string arriving_;

  std::map<std::string, std::string> committed_attributes_;
  std::map<std::string, std::string> attributes_ahead_;
  // The attributes whose value has yet to be set from the two maps above.
  std::set<std::string> outdated_attributes_;

  Mode mode_ = Mode::kTrain;
  bool attributes_marked_ = false;
  bool eval_mode_changes_state_ = false;
  StateChanges eval_mode_changes_;
  std::set<std::string> eval_mode_attributes_;
  std::vector<std::string> unfrozen_;
};

}  // namespace gradsum
