#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "server/shard/shard.h"
#include "tests/simulation/problem.h"
#include "tests/simulation/schedule.h"

namespace gradsum::simulation {

// Keeps to the protocol as a real worker's hub does, one small action at a time.
class Worker {
 public:
  using FindShard = std::function<std::shared_ptr<Shard>(const v1::Endpoint&)>;

  Worker(const Problem& problem, Schedule& schedule, FindShard find_shard);

  void OfferActions();

  std::deque<v1::WorkResponse> inbox;
  std::deque<v1::WorkRequest> outbox;
  // A dead one does nothing more, though what it has sent may still arrive.
  bool dead = false;

 private:
  struct Push {
    v1::PushHeader header;
    float value = 0;
  };
  struct Lane {
    std::shared_ptr<Shard> shard;
    int speed = 1;
    std::deque<Push> pushes;
    std::deque<uint64_t> pulls;
    int64_t next_chunk = 0;
    std::deque<v1::ServeRowsRequest> row_pushes;
    // The version that the copies of its rows have, and whether they are needed of a newer one.
    uint64_t rows_held = 0;
    bool rows_wanted = false;
  };
  struct PullProgress {
    size_t answers = 0;
    bool whole = true;
  };
  enum class Stage : uint8_t { kIdle, kStaging, kExchanging, kComputing };

  void Obey(const v1::WorkResponse& order);
  void Begin(const v1::Assignment& assignment);
  bool IsStaged();
  void Forward();
  void Backward();
  void GiveUp();
  void PushAll(v1::PushHeader header, const Weights& values);
  void Pull(uint64_t version);
  void PullOneChunk(Lane& lane);

  // In worker_rows.cc.
  void UploadRows(uint64_t attempt);
  void GetRows(Lane& lane);
  void PushRows(const v1::PushHeader& header, const Weights& gradient);

  const Problem& problem_;
  const std::vector<Weights> in_order_ = problem_.TrainInOrder();
  Schedule& schedule_;
  const FindShard find_shard_;
  const int speed_ = schedule_.AnySpeed();
  // The most samples that fit in a pass.
  const int64_t memory_ = 1 + schedule_.Below(12);
  std::deque<Lane> lanes_;

  Stage stage_ = Stage::kIdle;
  v1::Assignment assignment_;
  // A buffer that counts the steps.
  char buffer_ = 0;
  Weights weights_ = kStartingWeights;
  Weights staged_ = {};
  uint64_t loaded_ = 0;
  uint64_t pulling_ = 0;
  std::map<uint64_t, PullProgress> pulls_;
};

}  // namespace gradsum::simulation
