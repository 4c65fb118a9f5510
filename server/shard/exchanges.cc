#include "server/shard/exchanges.h"

#include <algorithm>
#include <utility>

#include "common/protocol/limits.h"

namespace gradsum {

absl::Status Exchanges::Add(v1::ExchangeRequest request, OnAnswer on_answer) {
  const int rank = request.rank();
  const int shares = request.shares();
  if (request.attempt() == 0 || rank < 0 || rank >= shares || shares > kMaxMembers) {
    return absl::OutOfRangeError("an exchange has an impossible attempt or rank");
  }
  v1::ExchangeResponse response;
  response.set_attempt(request.attempt());
  absl::MutexLock lock(&mutex_);
  // The coordinator's word of an earlier attempt's end may come later than this.
  DropLocked(request.attempt() - 1);
  if (request.attempt() <= dropped_) {
    on_answer(response);
    return absl::OkStatus();
  }
  if (parts_.contains(rank) ||
      (!parts_.empty() && parts_.begin()->second.request.shares() != shares)) {
    return absl::FailedPreconditionError("an exchange disagrees with the others of its attempt");
  }
  parts_[rank] = {std::move(request), std::move(on_answer)};
  if (std::ssize(parts_) < shares) return absl::OkStatus();

  const v1::ExchangeRequest& first = parts_[0].request;
  response.mutable_sums()->Resize(first.values_size(), 0);
  for (const auto& [place, part] : parts_) {
    // The coordinator will hear where each worker waits, and name the cause.
    if (part.request.label() != first.label() ||
        part.request.values_size() != first.values_size()) {
      return absl::OkStatus();
    }
    std::ranges::transform(response.sums(), part.request.values(), response.mutable_sums()->begin(),
                           std::plus());
  }
  AnswerAll(response);
  return absl::OkStatus();
}

void Exchanges::Drop(uint64_t attempt) {
  absl::MutexLock lock(&mutex_);
  DropLocked(attempt);
}

void Exchanges::DropLocked(uint64_t attempt) {
  dropped_ = std::max(dropped_, attempt);
  if (parts_.empty() || parts_.begin()->second.request.attempt() > dropped_) return;
  v1::ExchangeResponse response;
  response.set_attempt(parts_.begin()->second.request.attempt());
  AnswerAll(response);
}

// Under the lock, so that each worker's answers keep their order.
void Exchanges::AnswerAll(const v1::ExchangeResponse& response) {
  for (const auto& [rank, part] : std::exchange(parts_, {})) part.on_answer(response);
}

}  // namespace gradsum
