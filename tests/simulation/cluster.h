#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "server/coordinator/coordinator.h"
#include "tests/simulation/worker.h"

namespace gradsum::simulation {

// What outlives the server.
struct Disk {
  std::vector<Record> log;
  std::optional<StoredCheckpoint> checkpoint;
  std::vector<v1::ChunkState> checkpoint_chunks;
  std::optional<Weights> model;
};

using Workers = std::vector<std::unique_ptr<Worker>>;

// One incarnation: the real Coordinator and Shards, and Workers that come and go, joined by streams
// that are as slow as the schedule likes.
class Cluster {
 public:
  Cluster(const Problem& problem, Schedule& schedule, Disk& disk);

  // Returns when the model is written, or the job has to start over. Takes and returns the workers
  // that go from one incarnation to the next with their devices as they are.
  Workers Run(Workers survivors);

 private:
  struct WorkerSide {
    std::unique_ptr<Worker> worker;
    int speed = 1;
    bool is_reattached = false;
    // It is dead, or the coordinator is going to take it for dead.
    bool lost = false;
    bool connected = true;
  };
  struct ShardSide {
    int speed = 1;
    std::deque<v1::ServeResponse> inbox;
    std::deque<v1::ServeRequest> outbox;
    std::shared_ptr<Shard> shard;
  };

  void AddWorker(std::unique_ptr<Worker> worker = nullptr);
  void InjectFault();
  void OfferActions();
  void Obey(ShardSide& side, const v1::ServeResponse& order);
  void Execute(Commands commands);
  void DoSomeIo();
  void Save(Shard& shard, uint64_t version, int part);
  void FinishSaving();
  std::shared_ptr<Shard> ShardAt(const v1::Endpoint& endpoint) const;

  const Problem& problem_;
  Schedule& schedule_;
  Disk& disk_;
  const CoordinatorOptions options_;
  Coordinator coordinator_;
  // A shard's id is its port plus 1.
  std::map<MemberId, ShardSide> shards_;
  std::map<MemberId, WorkerSide> workers_;
  MemberId last_member_ = 0;

  std::deque<IoRequest> io_requests_;
  const int io_speed_ = schedule_.AnySpeed();
  int next_chunk_ = 0;
  std::vector<v1::ChunkState> chunks_read_;
  Weights saved_ = kStartingWeights;
  absl::Duration now_;
  bool begun_ = false;
  bool saving_ = false;
  bool ended_ = false;
};

}  // namespace gradsum::simulation
