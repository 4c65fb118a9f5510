#include "common/protocol/exchange_table.h"

#include <algorithm>
#include <string>
#include <utility>

#include "common/base/status.h"

namespace gradsum {
namespace {

std::string Place(const v1::Exchange& exchange) {
  return exchange.label().empty() ? "the end of forward" : exchange.label();
}

absl::Status Diverged(const std::string& one, const std::string& another) {
  return BadInput("devices call different BatchNorm layers: one is at ", one, " and another at ",
                  another, ". Statistics over the whole batch need every device to call the same ",
                  "ones; set group_size in the job to give each group of samples its own");
}

}  // namespace

absl::StatusOr<std::optional<v1::Exchange>> ExchangeTable::Add(int share,
                                                               const v1::Exchange& exchange) {
  waiting_[share].push_back(exchange);
  GRADSUM_RETURN_IF_ERROR(CheckForDeadlock());
  if (std::ranges::any_of(waiting_, [](const auto& queue) { return queue.empty(); })) {
    return std::nullopt;
  }
  v1::Exchange sum = std::move(waiting_[0].front());
  for (size_t i = 1; i < waiting_.size(); ++i) {
    const v1::Exchange& part = waiting_[i].front();
    if (part.label() != sum.label() || part.values_size() != sum.values_size()) {
      return Diverged(Place(sum), Place(part));
    }
    for (const auto& [name, count] : part.counts()) (*sum.mutable_counts())[name] += count;
    for (int j = 0; j < sum.values_size(); ++j) sum.set_values(j, sum.values(j) + part.values(j));
  }
  for (auto& queue : waiting_) queue.pop_front();
  return sum;
}

absl::Status ExchangeTable::Finish() {
  one_has_finished_ = true;
  return CheckForDeadlock();
}

const v1::Exchange* ExchangeTable::Open() const {
  const auto open =
      std::ranges::find_if(waiting_, [](const auto& queue) { return !queue.empty(); });
  return open == waiting_.end() ? nullptr : &open->front();
}

// A share finishes only after all its exchanges were answered. So once a share has finished, an
// exchange that is still waiting will never be answered.
absl::Status ExchangeTable::CheckForDeadlock() const {
  if (!one_has_finished_ || Open() == nullptr) return absl::OkStatus();
  return Diverged(Place(*Open()), "the end of the step");
}

}  // namespace gradsum
