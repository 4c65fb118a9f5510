#include "server/shard/exchanges.h"

#include <algorithm>
#include <utility>

#include "common/protocol/limits.h"

namespace gradsum {

absl::Status Exchanges::Add(v1::ExchangeRequest request, OnAnswer on_answer) {
  const int rank = request.rank();
  const int shares = request.shares();
  if (rank < 0 || rank >= shares || shares > kMaxMembers ||
      request.values_size() > kMaxExchangeValues || request.parts_size() > kMaxDevices) {
    return absl::OutOfRangeError("an exchange has an impossible rank or size");
  }
  v1::ExchangeResponse response;
  response.set_attempt(request.attempt());
  absl::MutexLock lock(&mutex_);
  if (request.attempt() <= dropped_) {
    on_answer(response);
    return absl::OkStatus();
  }
  Parts& parts = open_[request.attempt()];
  if (parts.contains(rank) ||
      (!parts.empty() && parts.begin()->second.request.shares() != shares)) {
    return absl::FailedPreconditionError("an exchange disagrees with the others of its attempt");
  }
  parts[rank] = {std::move(request), std::move(on_answer)};
  if (std::ssize(parts) < shares) return absl::OkStatus();

  const v1::ExchangeRequest& first = parts[0].request;
  for (const auto& [place, part] : parts) {
    // The coordinator will hear where each worker waits, and name the cause.
    if (part.request.label() != first.label() ||
        part.request.values_size() != first.values_size()) {
      return absl::OkStatus();
    }
  }
  first.parts().empty() ? AnswerSum(parts, response) : AnswerGather(parts, response);
  open_.erase(response.attempt());
  return absl::OkStatus();
}

void Exchanges::AnswerSum(const Parts& parts, v1::ExchangeResponse response) {
  response.mutable_sums()->Resize(parts.at(0).request.values_size(), 0);
  for (const auto& [rank, part] : parts) {
    std::ranges::transform(response.sums(), part.request.values(), response.mutable_sums()->begin(),
                           std::plus());
  }
  for (const auto& [rank, part] : parts) part.on_answer(response);
}

void Exchanges::AnswerGather(const Parts& parts, v1::ExchangeResponse response) {
  size_t bytes = 0;
  for (const auto& [rank, part] : parts) bytes += part.request.ByteSizeLong();
  for (const auto& [receiver, answered] : parts) {
    v1::OtherParts& others = *response.mutable_others();
    others.Clear();
    others.set_are_too_large(std::cmp_greater(bytes, kMaxGatherMessageBytes));
    for (const auto& [rank, part] : parts) {
      if (rank == receiver || others.are_too_large()) continue;
      (rank < receiver ? others.mutable_before() : others.mutable_after())
          ->MergeFrom(part.request.parts());
    }
    answered.on_answer(response);
  }
}

void Exchanges::Drop(uint64_t attempt) {
  absl::MutexLock lock(&mutex_);
  dropped_ = std::max(dropped_, attempt);
  for (; !open_.empty() && open_.begin()->first <= dropped_; open_.erase(open_.begin())) {
    v1::ExchangeResponse response;
    response.set_attempt(open_.begin()->first);
    for (const auto& [rank, part] : open_.begin()->second) part.on_answer(response);
  }
}

}  // namespace gradsum
