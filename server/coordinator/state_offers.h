#pragma once

#include <optional>

#include "server/coordinator/membership.h"

namespace gradsum {

// Decides whether an incarnation goes on from a state that workers have brought along.
class StateOffers {
 public:
  StateOffers(RunState& run, const Membership& members) : run_(run), members_(members) {}

  // Whether a newer state, or more copies of it, are likely to come soon.
  bool AreWorthWaitingFor();

  // The newest state that a ready worker offers, unless the checkpoint is newer.
  std::optional<v1::HeldState> Newest() const;

 private:
  RunState& run_;
  const Membership& members_;
  // When a state with every logged step first came.
  std::optional<absl::Duration> complete_since_;
};

}  // namespace gradsum
