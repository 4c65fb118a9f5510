#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>

#include "gradsum/v1/shard.pb.h"

namespace gradsum {

// Adds up or gathers what all workers need in mid-step, in the order of their ranks. A worker
// makes one exchange at a time, so an attempt has at most one open. Thread-safe.
class Exchanges {
 public:
  // It must not call this object.
  using OnAnswer = std::function<void(const v1::ExchangeResponse&)>;

  // Unless the request is malformed, calls back now or on another thread: with the result once
  // every worker has sent its part, or without it once the attempt is dropped.
  absl::Status Add(v1::ExchangeRequest request, OnAnswer on_answer);

  // No attempt up to this one will be committed.
  void Drop(uint64_t attempt);

 private:
  struct Part {
    v1::ExchangeRequest request;
    OnAnswer on_answer;
  };

  // By rank.
  using Parts = std::map<int, Part>;

  static void AnswerSum(const Parts& parts, v1::ExchangeResponse response);
  static void AnswerGather(const Parts& parts, v1::ExchangeResponse response);

  absl::Mutex mutex_;
  uint64_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;
  // By attempt. The coordinator's word of an attempt's end may come after the next has begun.
  std::map<uint64_t, Parts> open_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradsum
