#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <vector>

#include "gradsum/v1/state.pb.h"
#include "tests/simulation/problem.h"

namespace gradsum::simulation {

// What a device holds. A snapshot has all of it but the table's rows.
struct Replica {
  // Throws unless it is what one device has after `steps`, and after their evaluation unless that
  // is due.
  void Check(const Problem& problem, int64_t steps, bool evaluation_due) const;

  // It has more parts than may be on their way at once.
  std::deque<v1::SnapshotPart> ToSnapshot(const v1::SnapshotRequest& request) const;
  // Takes a snapshot's parts up to, but without, the last. Returns false if some are still to come.
  bool Load(const std::vector<v1::SnapshotPart>& parts);

  Weights weights = kStartingWeights;
  // A buffer that holds how many steps have been taken.
  char buffer = 0;

  // The rest is for an optimizer on the devices.
  uint64_t hash_of_buffer = kHashOfStartingBuffer;
  std::array<float, kDense> velocity = {};
  int evaluations = 0;
  // Stands for the weights' last bits: a fingerprint shows it, but no gradient depends on it.
  int last_bits = 0;
  // The incarnation that made its last step, since a redone step gives the same weights.
  uint64_t made_in = 0;
};

}  // namespace gradsum::simulation
