#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <vector>

#include <absl/status/statusor.h>

#include "server/coordinator/consistency_policy.h"

namespace gradsum {

// Takes the workers through the evaluation set once. Each worker's share is cut into pieces, and
// each piece is a deferred attempt of one worker, so a fault costs only that piece.
//
// A worker that has finished its own pieces takes those of others. With `deterministic` it takes
// only those of workers that are gone, since the bits depend on which devices run a piece.
class EvaluationPieces {
 public:
  struct Total {
    v1::Report report;
    // In the order of the samples.
    std::vector<v1::Predictions> predictions;
    // Those that finished a piece.
    std::set<MemberId> workers;
  };

  // Shares the set among `workers`, of which there is at least one.
  EvaluationPieces(const Scheduling& parts, const std::vector<MemberId>& workers);

  // Gives a piece to each of `workers` that is not busy, as far as there are any.
  void HandOut(std::vector<MemberId> workers);
  // Takes the complete attempts, and queues the pieces of dropped ones again.
  void Collect();

  bool done() const { return waiting_.empty() && running_.empty(); }
  // Adds the pieces up in the order of the samples. Call it once, when all are done.
  absl::StatusOr<Total> TakeTotal();

 private:
  struct Piece {
    v1::Range range;
    // The last worker to be given the piece.
    MemberId worker = 0;
    v1::Report report;
    std::map<int64_t, v1::Predictions> predictions;
  };
  using Queues = std::map<MemberId, std::deque<size_t>>;

  void CutShare(MemberId worker, const v1::Range& share);
  // The longest queue that another worker may take from, or the end.
  Queues::iterator QueueToShare();
  void Start(MemberId worker, Queues::iterator queue);

  const Scheduling parts_;
  // A device's even share of a training batch.
  int64_t known_to_fit_ = 0;
  // For each worker that takes part, its devices' shares of the next training batch, if known.
  std::map<MemberId, std::vector<v1::DeviceShare>> next_;
  // In the order of the samples.
  std::vector<Piece> pieces_;
  // Indices into pieces_: by the worker that they are meant for, and by attempt. No queue is empty.
  Queues waiting_;
  std::map<uint64_t, size_t> running_;
};

}  // namespace gradsum
