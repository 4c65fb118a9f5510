#pragma once

#include <algorithm>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/protocol/shares.h"
#include "server/consistency/choose_policy.h"
#include "server/coordinator/coordinator.h"
#include "tests/support/protos.h"
#include "tests/support/status_matchers.h"

namespace gradsum::test {

inline constexpr char kModel[] =
    "schema {parameters {names: 'w' shape: 64 dtype: DTYPE_F32}"
    "        untrained {names: 'b' shape: 2 dtype: DTYPE_U8}} untrained_hashes: 5 ";
inline constexpr MemberId kShardA = 1;
inline constexpr MemberId kShardB = 2;

// Plays the members of a job with 2 shards, 10 samples and batches of 4.
class CoordinatorTest : public testing::Test {
 protected:
  void Create(const std::string& settings = "", int min_workers = 2, RunIdentity identity = {}) {
    commands_.clear();
    const auto job =
        Proto<v1::Job>("batch_size: 4 epochs: 20 optimizer {defaults {lr: 0.5}} ", settings);
    coordinator_ = std::make_unique<Coordinator>(
        job,
        CoordinatorOptions{
            .shards = 2, .min_workers = min_workers, .identity = std::move(identity)},
        ChooseConsistencyPolicy(job));
  }

  template <typename... Pieces>
  void Worker(MemberId id, const Pieces&... text) {
    Keep(coordinator_->OnWorker(id, Proto<v1::WorkRequest>(text...)));
  }
  template <typename... Pieces>
  void Shard(MemberId id, const Pieces&... text) {
    Keep(coordinator_->OnShard(id, Proto<v1::ServeRequest>(text...)));
  }
  void Disconnect(MemberId id) { Keep(coordinator_->OnDisconnect(id)); }

  void Tick(int seconds) { Keep(coordinator_->OnTick(absl::Seconds(seconds))); }
  void EndCheckpoint(const absl::Status& status) { Keep(coordinator_->OnCheckpointEnded(status)); }

  void Load(MemberId id,
            const std::string& description = absl::StrCat(kModel, "train {size: 10}")) {
    Worker(id, "hello {protocol: ", kProtocolVersion, " host: 'h' devices: 'cpu 0'}");
    Worker(id, "loaded {", description, "}");
  }

  // Up to the first assignments, attempt 2, of workers 10 and 11.
  void Begin(const std::string& settings = "", const std::string& data = "train {size: 10}") {
    Create(settings);
    for (const MemberId id : {10, 11}) Load(id, kModel + data);
    Shard(kShardA, "hello {protocol: ", kProtocolVersion, "}");
    Shard(kShardB, "hello {protocol: ", kProtocolVersion, " endpoint {port: 9}}");
    for (const MemberId id : {kShardA, kShardB}) Shard(id, "done {}");
    for (const MemberId id : {10, 11}) Worker(id, "done {}");
    Worker(10, "piece {data: 'ab'}");
    Worker(10, "report {attempt: 1}");
    Update(1, "0");
  }

  void Report(MemberId id, int attempt, const std::string& more = "") {
    int64_t samples = 0;
    for (const TellWorker& tell : All<TellWorker>()) {
      if (tell.worker != id || std::cmp_not_equal(tell.message.assignment().attempt(), attempt)) {
        continue;
      }
      samples = SizeOf(tell.message.assignment().devices(0).range());
    }
    Worker(id, "report {attempt: ", attempt, " samples: ", samples, " lr_factor: 1 ", more, "}");
  }
  void EchoHolds() {
    for (const auto& [id, message] : All<TellShard>()) {
      if (message.has_hold()) Shard(id, "held {number: ", message.hold().number(), "}");
    }
  }
  void Commit(int attempt) {
    for (const MemberId id : {10, 11}) Report(id, attempt);
    Update(attempt);
  }
  void Update(int attempt, const char* second_squared_norm = "16") {
    Shard(kShardA, "updated {attempt: ", attempt, " squared_norm: 9}");
    Shard(kShardB, "updated {attempt: ", attempt, " squared_norm: ", second_squared_norm, "}");
  }

  template <typename T>
  std::vector<T> All() const {
    std::vector<T> found;
    for (const Command& command : commands_) {
      if (const T* wanted = std::get_if<T>(&command)) found.push_back(*wanted);
    }
    return found;
  }
  // The `back`th last message to a worker.
  v1::WorkResponse Told(MemberId id, int back = 0) const {
    std::vector<v1::WorkResponse> told;
    for (const TellWorker& tell : All<TellWorker>()) {
      if (tell.worker == id) tell.ForEachMessage([&](const auto& one) { told.push_back(one); });
    }
    return told.at(told.size() - 1 - back);
  }
  std::vector<std::string> Notices() const {
    std::vector<std::string> texts;
    for (const Notice& notice : All<Notice>()) texts.push_back(notice.text);
    return texts;
  }

 private:
  void Keep(Commands commands) { std::ranges::move(commands, std::back_inserter(commands_)); }

  std::unique_ptr<Coordinator> coordinator_;
  Commands commands_;
};

}  // namespace gradsum::test
