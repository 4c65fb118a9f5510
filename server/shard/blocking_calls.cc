#include "server/shard/blocking_calls.h"

#include <chrono>
#include <future>
#include <memory>

namespace gradsum {

absl::Status PushAndWait(Shard& shard, const v1::PushHeader& header, Bytes values) {
  const auto promise = std::make_shared<std::promise<void>>();
  const std::future<void> released = promise->get_future();
  absl::Status status =
      shard.Push(header, values, {nullptr, [promise](const void*) { promise->set_value(); }});
  released.wait();
  return status;
}

std::optional<Bytes> PullAndWait(Shard& shard, uint64_t version, int64_t index,
                                 v1::PullRequest::Form form, absl::FunctionRef<bool()> cancelled) {
  const auto promise = std::make_shared<std::promise<std::optional<Bytes>>>();
  std::future<std::optional<Bytes>> chunk = promise->get_future();
  shard.Pull(version, index, form,
             [promise](std::optional<Bytes> bytes) { promise->set_value(bytes); });
  while (chunk.wait_for(std::chrono::milliseconds(200)) != std::future_status::ready) {
    if (cancelled()) return std::nullopt;
  }
  return chunk.get();
}

}  // namespace gradsum
