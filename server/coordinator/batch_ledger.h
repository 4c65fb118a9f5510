#pragma once

#include <cstdint>
#include <set>

#include "gradsum/v1/checkpoint.pb.h"

namespace gradsum {

// Which of the plan's batches have been committed. Only async mode commits them out of order.
class BatchLedger {
 public:
  BatchLedger() = default;
  explicit BatchLedger(const v1::Position& position)
      : owed_(position.owed_batches().begin(), position.owed_batches().end()),
        fresh_(position.steps() + position.owed_batches_size()) {}

  void AddTo(v1::Position& position) const {
    position.mutable_owed_batches()->Assign(owed_.begin(), owed_.end());
  }

  void NoteDone(int64_t batch) {
    for (; fresh_ <= batch; ++fresh_) {
      if (fresh_ != batch) owed_.insert(fresh_);
    }
    owed_.erase(batch);
  }

  // The first that is neither done nor among `taken`.
  int64_t FirstBut(const std::set<int64_t>& taken) const {
    for (const int64_t batch : owed_) {
      if (!taken.contains(batch)) return batch;
    }
    int64_t batch = fresh_;
    while (taken.contains(batch)) ++batch;
    return batch;
  }

 private:
  // None from `fresh_` on is done, and all before it but these are.
  std::set<int64_t> owed_;
  int64_t fresh_ = 0;
};

}  // namespace gradsum
