#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "worker/agent/computation.h"
#include "worker/agent/events.h"
#include "worker/agent/local_round.h"
#include "worker/agent/state_holder.h"
#include "worker/agent/worker_io.h"

namespace gradsum {

// Does a worker's part of one attempt after another, within one incarnation of the job. Advance
// shows an attempt from top to bottom. kInvalidArgument from a method is a mistake in the task.
class AttemptRunner {
 public:
  // The references must outlive it.
  AttemptRunner(WorkerIo& io, StateHolder& holder, const v1::Job& job,
                const v1::Partition& partition, int devices, std::unique_ptr<ShardClient> shards);

  // Orders must be obeyed in turn, so one that can't be taken yet holds up those behind it.
  bool CanTake(const v1::WorkResponse& order) const;
  absl::Status Obey(v1::WorkResponse order);
  absl::Status OnDevice(int rank, v1::DeviceEvent event);
  absl::Status OnShards(const ShardEvent& event);
  // Call it after each of those.
  absl::Status Advance();

  // Gives up the attempt under way. The devices may go on computing for a while.
  void Cancel();
  bool devices_are_busy() const { return stage_ == Stage::kComputing; }
  int64_t versions_loaded() const { return versions_loaded_; }

 private:
  enum class Stage : uint8_t {
    kIdle,
    kFetching,
    kComputing,
    kPushingRows,
    kAwaitingSum,
    kCommitting
  };

  struct LastPull {
    uint64_t version = 0;
    v1::PullRequest::Form form = {};
    // How many of its buckets are on the host, and on their way from there to the GPUs.
    int arrived = 0;
    int staged = 0;
  };

  absl::Status Begin(v1::Assignment assignment);
  void StageArrivedBuckets();
  void AnnounceEndOfExchanges();
  // Returns false until the devices have the base version, or `work` tells them to load it.
  bool FetchBase(v1::DeviceWork& work);
  void BeginCommit(v1::Commit commit);
  void BeginComputation(int busy, bool shared);
  void Compute(v1::DeviceWork work);
  // For an order that involves no samples, and that every device answers.
  void AskAllDevices(const v1::DeviceOrder& order);
  void ContinueRound(LocalRound& round);
  void Pull(uint64_t version, v1::PullRequest::Form form);
  void Request(RowRequest request);
  void ToAllDevices(const v1::DeviceOrder& order);
  void Report(v1::Report report);
  void GiveUp();
  void BecomeIdle();

  WorkerIo& io_;
  StateHolder& holder_;
  const int devices_;
  const bool has_tables_;
  const bool pulls_sums_;
  std::optional<LocalRound> round_;
  const std::unique_ptr<ShardClient> shards_;

  // The version that the devices hold, or 0.
  uint64_t loaded_ = 0;
  int64_t versions_loaded_ = 0;
  // The pull that was begun last, and the one that ended last.
  LastPull pull_;
  PullEnded pulled_;
  int open_row_requests_ = 0;
  // Whether this worker had samples in the last attempt.
  bool had_samples_ = false;

  // The attempt under way. An upload or a scoring has no assignment.
  Stage stage_ = Stage::kIdle;
  v1::Assignment assignment_;
  v1::PushHeader header_;
  std::optional<Computation> computation_;
  v1::Report report_;
  v1::Commit commit_;
  int64_t stage_began_ = 0;
  double seconds_fetching_ = 0;
  int64_t network_bytes_ = 0;
};

}  // namespace gradsum
