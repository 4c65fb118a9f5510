#pragma once

#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "gradsum/v1/step.pb.h"

namespace gradsum {

// The label of the exchange for a whole-batch loss. All others are BatchNorm's.
inline constexpr char kGatherLabel[] = "the gather for batch_loss";

// After this long, a share that waits in an exchange says so. See v1::Wait.
inline constexpr absl::Duration kExchangePatience = absl::Milliseconds(100);

// Knows where the shares of one attempt wait for each other, and adds up their counts in the
// shares' order. Shares that go different ways get an error where they would otherwise hang.
class ExchangeTable {
 public:
  explicit ExchangeTable(int shares) : shares_(shares) {}

  // Returns the sum if this was the last share to send its counts.
  absl::StatusOr<std::optional<v1::Counts>> Add(int share, const v1::Counts& counts);
  absl::Status Note(int share, const v1::Wait& wait);
  // As Note, for a share that has made its last exchange.
  absl::Status Finish(int share, int exchanges);

  bool AwaitsCounts(int share) const { return shares_[share].counts.has_value(); }
  // Whether the share has done all that it can without the others.
  bool IsHeldUp(int share) const;
  // The label of an exchange that some share is waiting at, or empty.
  std::string OpenLabel() const;

 private:
  struct Share {
    // Until they are answered.
    std::optional<v1::Counts> counts;
    v1::Wait wait;
  };

  absl::Status CheckForDeadlock(const Share& changed) const;
  static absl::Status CheckIsComing(const Share& waiter, const Share& other);

  std::vector<Share> shares_;
};

}  // namespace gradsum
