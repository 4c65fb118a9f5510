#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "server/shard/shard.h"
#include "tests/simulation/problem.h"
#include "tests/simulation/schedule.h"
#include "worker/client/row_client.h"

namespace gradsum::simulation {

// Stands in for the ParameterClient's threads and the network, one small action at a time. Rows go
// through the real RowClient.
class Links final : public ShardClient {
 public:
  struct Staging {
    // The gradient as it is at this moment.
    std::function<Weights()> outgoing;
    // As on a GPU, only Stage writes here. Each chunk is a bucket.
    Weights* incoming = nullptr;
  };

  Links(const v1::Partition& partition, const std::vector<std::shared_ptr<Shard>>& shards,
        Schedule& schedule, Staging staging, RowClient::Emit emit);

  // What a dead worker has sent may still arrive.
  void OfferActions(bool dead);

  void Push(v1::PushHeader header, const v1::BucketReady& bucket) override;
  void AbandonPushes() override;
  void Pull(uint64_t version, v1::PullRequest::Form form) override;
  void Stage(int first, int end, v1::PullRequest::Form /*form*/, bool is_idle) override;
  void Adopt(bool /*as_update*/) override {}
  int64_t NetworkBytes(v1::PullRequest::Form /*form*/) const override { return 0; }
  void Request(RowRequest request) override { row_requests_.push_back(std::move(request)); }

 private:
  class SlowRowLink;
  // Set once the shard has decided.
  using Answer = std::optional<std::optional<Bytes>>;
  struct Peer {
    std::shared_ptr<Shard> shard;
    int speed = 1;
    // Pushes whose values have yet to be read, and those that are on the network.
    std::deque<v1::PushHeader> queued;
    std::deque<std::pair<v1::PushHeader, float>> sent;
    std::deque<v1::ServeRowsRequest> sent_rows;
    std::deque<std::pair<uint64_t, v1::PullRequest::Form>> pulls;
    int64_t next_index = 0;
    std::shared_ptr<Answer> answer;
  };

  struct PullProgress {
    // How many shards have answered, and whether all had the version.
    int answers = 0;
    bool whole = true;
    std::array<bool, kDense> arrived = {};
  };

  void TakeAnswer(Peer& peer);

  Schedule& schedule_;
  const Staging staging_;
  const RowClient::Emit emit_;
  const Layout layout_;
  std::deque<Peer> peers_;
  std::unique_ptr<RowClient> rows_;
  std::deque<RowRequest> row_requests_;
  std::map<uint64_t, PullProgress> pulls_;
  Weights on_host_ = {};
};

}  // namespace gradsum::simulation
