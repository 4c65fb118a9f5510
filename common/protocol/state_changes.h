#pragma once

#include <string>
#include <utility>
#include <vector>

#include <absl/status/status.h>

#include "gradsum/v1/model.pb.h"

// The rule for state: a change commits if every call of the step in the batch makes it.

namespace gradsum {

using StateChanges = google::protobuf::RepeatedPtrField<v1::StateChange>;

// Equal for two changes to the same tensor or attribute.
inline std::pair<int, std::string> TargetOf(const v1::StateChange& change) {
  return {change.tensor(), change.attribute()};
}

inline bool IsAttribute(const v1::StateChange& change) {
  return !change.attribute().empty() && !change.is_parameter();
}

// The first trained parameter among `changes`, or "".
std::string FirstParameterIn(const StateChanges& changes);

// The error for a trained parameter whose new value depends on the call.
absl::Status SharesDifferOnParameter(const std::string& name);

// Adds the next share's changes to those of the shares before it. Groups' running statistics are
// summed. Any other change that the two don't both make, up to rounding, is marked as differing.
void AddChanges(StateChanges& sum, const StateChanges& share);

// Adds what a whole-batch loss did, once, to the sum of several calls' changes. The loss followed
// one of those calls, and made that call's changes `after` out of `before`. `weight` is how many
// times that call's samples the sum covers.
absl::Status AddBatchLossChanges(StateChanges& sum, const StateChanges& before,
                                 const StateChanges& after, double weight);

// The error for state whose new value depends on the call. `names` are quoted.
absl::Status SharesDifferOn(const std::vector<std::string>& names);

// Fails, with the names and a remedy, if the shares differed on state that a later call may read.
absl::Status CheckSharesAgree(const StateChanges& sum, const v1::Schema& schema);

}  // namespace gradsum
