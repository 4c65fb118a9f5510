#pragma once

#include <deque>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "server/coordinator/coordinator.h"
#include "tests/simulation/auditor.h"
#include "tests/simulation/disk_thread.h"

namespace gradsum::simulation {

using Workers = std::vector<std::unique_ptr<Worker>>;

// One incarnation: the real Coordinator and Shards, and Workers that come and go, joined by streams
// that are as slow as the schedule likes.
class Cluster {
 public:
  Cluster(const Problem& problem, Schedule& schedule, Disk& disk);

  // Returns when the model is written, or the job has to start over. Takes and returns the workers
  // that go from one incarnation to the next with their devices as they are.
  Workers Run(Workers survivors);
  // Whether the job has ended with an error, for the user to mend.
  bool has_failed() const { return has_failed_; }

 private:
  struct WorkerSide {
    std::unique_ptr<Worker> worker;
    int speed = 1;
    bool is_reattached = false;
    // It is dead, or the coordinator is going to take it for dead.
    bool lost = false;
    bool connected = true;
    // It has been told that training is done, so it won't join again.
    bool is_finishing = false;
  };
  struct ShardSide {
    int speed = 1;
    std::deque<v1::ServeResponse> inbox;
    std::deque<v1::ServeRequest> outbox;
    std::shared_ptr<Shard> shard;
  };

  void AddWorker(std::unique_ptr<Worker> worker = nullptr);
  void BringBack();
  void Wait();
  void Tick();
  void InjectFault();
  bool InjectWorkerFault();
  void OfferActions();
  void Obey(ShardSide& side, const v1::ServeResponse& order);
  void Execute(Commands commands);
  void Tell(const TellWorker& tell);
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
  // They have their devices as they were, and have yet to dial this incarnation.
  Workers away_;

  DiskThread disk_thread_{
      problem_,
      schedule_,
      disk_,
      {coordinator_, [this](Commands commands) { Execute(std::move(commands)); },
       [this](const v1::Endpoint& endpoint) { return ShardAt(endpoint); }}};
  Auditor auditor_{problem_, schedule_, disk_};
  absl::Duration now_;
  bool begun_ = false;
  bool saving_ = false;
  bool ended_ = false;
  bool has_failed_ = false;
  // How often time has passed since anything else happened.
  int idle_ticks_ = 0;
};

}  // namespace gradsum::simulation
