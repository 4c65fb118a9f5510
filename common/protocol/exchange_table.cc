#include "common/protocol/exchange_table.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"

namespace gradsum {
namespace {

constexpr char kEndOfForward[] = "the end of forward";
constexpr char kEndOfStep[] = "the end of the step";

bool IsAtExchange(const v1::Wait& wait) {
  return wait.kind() == v1::Wait::KIND_FOR_DEVICES || wait.kind() == v1::Wait::KIND_FOR_WORKERS;
}

absl::Status Diverged(const std::string& one, const std::string& another) {
  if (one == kGatherLabel && (another == kEndOfForward || another == kEndOfStep)) {
    return BadInput("the step gathers values on some devices and not on others; return the same ",
                    "names in the Output's gather, whatever the samples are");
  }
  return BadInput("devices call different BatchNorm layers: one is at ", one, " and another at ",
                  another, ". Statistics over the whole batch need every device to call the same ",
                  "ones; set group_size in the job to give each group of samples its own");
}

}  // namespace

absl::StatusOr<std::optional<v1::Counts>> ExchangeTable::Add(int share, const v1::Counts& counts) {
  shares_[share].counts = counts;
  GRADSUM_RETURN_IF_ERROR(CheckForDeadlock(shares_[share]));
  if (!std::ranges::all_of(shares_, [](const Share& one) { return one.counts.has_value(); })) {
    return std::nullopt;
  }
  v1::Counts sum;
  sum.set_attempt(counts.attempt());
  for (Share& one : shares_) {
    const v1::Counts part = std::exchange(one.counts, std::nullopt).value_or(v1::Counts());
    for (const auto& [name, count] : part.values()) (*sum.mutable_values())[name] += count;
    if (!part.blocks()) continue;
    sum.set_blocks(true);
    sum.set_exchanges(part.exchanges());
  }
  return sum;
}

absl::Status ExchangeTable::Note(int share, const v1::Wait& wait) {
  shares_[share].wait = wait;
  return CheckForDeadlock(shares_[share]);
}

absl::Status ExchangeTable::Finish(int share, int exchanges) {
  v1::Wait wait;
  wait.set_kind(v1::Wait::KIND_AT_END);
  wait.set_exchanges(exchanges);
  return Note(share, wait);
}

bool ExchangeTable::IsHeldUp(int share) const {
  return AwaitsCounts(share) || shares_[share].wait.kind() != v1::Wait::KIND_UNSPECIFIED;
}

std::string ExchangeTable::OpenLabel() const {
  const auto open = std::ranges::find_if(shares_, IsAtExchange, &Share::wait);
  return open == shares_.end() ? "" : open->wait.label();
}

absl::Status ExchangeTable::CheckForDeadlock(const Share& changed) const {
  for (const Share& other : shares_) {
    GRADSUM_RETURN_IF_ERROR(CheckIsComing(changed, other));
    GRADSUM_RETURN_IF_ERROR(CheckIsComing(other, changed));
  }
  return absl::OkStatus();
}

// Word that a wait is over may come late, so only the numbers of exchanges can be compared.
absl::Status ExchangeTable::CheckIsComing(const Share& waiter, const Share& other) {
  const bool has_ended = other.wait.kind() == v1::Wait::KIND_AT_END;
  // A share ends only after its counts were answered.
  if (waiter.counts && has_ended) return Diverged(kEndOfForward, kEndOfStep);
  const v1::Wait& wait = waiter.wait;
  if (!IsAtExchange(wait)) return absl::OkStatus();
  if (has_ended && other.wait.exchanges() <= wait.exchanges()) {
    return Diverged(wait.label(), kEndOfStep);
  }
  if (other.counts && other.counts->blocks() && !waiter.counts &&
      other.counts->exchanges() <= wait.exchanges()) {
    return Diverged(wait.label(), kEndOfForward);
  }
  if (IsAtExchange(other.wait) && other.wait.exchanges() == wait.exchanges() &&
      (other.wait.label() != wait.label() || other.wait.size() != wait.size())) {
    return Diverged(wait.label(), other.wait.label());
  }
  return absl::OkStatus();
}

}  // namespace gradsum
