#pragma once

#include <deque>
#include <optional>
#include <vector>

#include <absl/status/statusor.h>

#include "gradsum/v1/step.pb.h"

namespace gradsum {

// Matches the shares' exchanges in one attempt, first with first and so on, and adds them in the
// shares' order. Shares that go different ways get an error where they would otherwise hang.
class ExchangeTable {
 public:
  explicit ExchangeTable(int shares) : waiting_(shares) {}

  // Returns the sum if this was the last share to arrive at an exchange.
  absl::StatusOr<std::optional<v1::Exchange>> Add(int share, const v1::Exchange& exchange);

  // A share has made its last exchange.
  absl::Status Finish();

  // How many of a share's exchanges have no answer yet.
  size_t Unanswered(int share) const { return waiting_[share].size(); }
  // An exchange that some shares are waiting at, or null.
  const v1::Exchange* Open() const;

 private:
  absl::Status CheckForDeadlock() const;

  std::vector<std::deque<v1::Exchange>> waiting_;
  bool one_has_finished_ = false;
};

}  // namespace gradsum
