#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "server/coordinator/checkpointer.h"
#include "server/coordinator/drift.h"

namespace gradsum {

// The workers that hold the latest state. Takes them through one commit at a time, and logs its
// record only once they all have made it, so that a record is never without its state.
class StateHolders {
 public:
  StateHolders(RunState& run, Membership& members, const Checkpointer& checkpointer)
      : run_(run), members_(members), checkpointer_(checkpointer) {}

  std::vector<MemberId> All() const;
  // The one that is best asked for a snapshot.
  std::optional<MemberId> Source() const;
  void Clear();

  // The latest state, with no records.
  v1::HeldState State() const;
  void ContinueFrom(const v1::StateId& id) { number_ = id.number(); }
  // For a snapshot that replaces what the holders have.
  void Renumber() { ++number_; }

  // Moves them on to the run's present position, after whatever `commit` has them do.
  void Commit(v1::Commit commit, std::optional<Record> record = std::nullopt);
  // A commit that only compares their models.
  void Compare();
  void OnCommitted(MemberId worker, const v1::Committed& committed);
  // Concludes the commit under way, if all have answered. Returns false if it is still under way.
  bool Conclude();

  // Whether their models have been compared since the last update, and how that last came out.
  bool are_compared() const { return are_compared_; }
  const Drift& drift() const { return drift_; }

 private:
  struct OpenCommit {
    v1::Commit::Kind kind = v1::Commit::KIND_UNSPECIFIED;
    std::optional<Record> record;
    std::vector<v1::Committed> answers;
  };

  void Judge(const OpenCommit& commit);

  RunState& run_;
  Membership& members_;
  const Checkpointer& checkpointer_;
  int64_t number_ = 0;
  std::optional<OpenCommit> open_;
  bool are_compared_ = false;
  Drift drift_;
};

}  // namespace gradsum
