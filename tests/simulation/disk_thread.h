#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "server/coordinator/coordinator.h"
#include "server/shard/shard.h"
#include "tests/simulation/disk.h"

namespace gradsum::simulation {

// Stands in for an Incarnation's own thread and its DiskPort. It moves one part at a time, so that
// training goes on in between.
class DiskThread {
 public:
  struct Server {
    Coordinator& coordinator;
    std::function<void(Commands)> execute;
    std::function<std::shared_ptr<Shard>(const v1::Endpoint&)> find_shard;
  };

  DiskThread(const Problem& problem, Schedule& schedule, Disk& disk, Server server)
      : problem_(problem), schedule_(schedule), disk_(disk), server_(std::move(server)) {}

  void OfferActions();
  bool has_been_full() const { return has_been_full_; }

  std::deque<IoRequest> requests;
  std::deque<v1::WorkResponse> inbox;

 private:
  // How far the first of `requests` has got.
  struct Progress {
    bool has_asked_for_model = false;
    // 0 until its SnapshotRequest has come.
    uint64_t transfer = 0;
    std::deque<v1::SnapshotPart> unsent;
    int on_their_way = 0;
    std::vector<v1::SnapshotPart> received;
    std::optional<Replica> replica;
    int parts_done = 0;
    std::map<int, v1::ChunkState> chunks;
    Weights model = kStartingWeights;
  };

  bool AwaitsMessage() const;
  void TakeMessage();
  void Receive(const v1::SnapshotPart& part);
  void Work();
  void MovePart(const IoRequest& request, int part);
  void Write(const WriteCheckpoint& write, Progress done);
  std::pair<IoRequest, Progress> Pop();

  const Problem& problem_;
  Schedule& schedule_;
  Disk& disk_;
  const Server server_;
  const int speed_ = schedule_.AnySpeed();
  Progress progress_;
  bool has_been_full_ = false;
};

}  // namespace gradsum::simulation
