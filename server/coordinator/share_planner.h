#pragma once

#include <cstdint>
#include <vector>

#include "server/coordinator/attempt.h"
#include "server/coordinator/membership.h"

namespace gradsum {

// Learns how fast each device is and how much it can hold, so that batches are shared to suit.
class SharePlanner {
 public:
  SharePlanner(RunState& run, Membership& members) : run_(run), members_(members) {}

  LoadBalancer Among(const std::vector<MemberId>& workers) {
    return {members_.DevicesOf(workers), one_pass_};
  }

  // kResourceExhausted if these workers' devices can't hold the batch.
  absl::Status CheckFits(const std::vector<MemberId>& workers, int64_t batch);
  // Stops the job with that error, unless more workers may come.
  void OnTooLittleMemory(const absl::Status& error);

  // A redo of a dropped attempt counts too: several devices often run out of memory together.
  void OnRedo(MemberId id, const v1::Redo& redo);
  void OnStep(const Attempt& attempt);

 private:
  RunState& run_;
  Membership& members_;
  // BatchNorm needs each device's share in one pass.
  bool one_pass_ = false;
  // The most devices that have taken a step together.
  size_t most_devices_ = 0;
};

}  // namespace gradsum
