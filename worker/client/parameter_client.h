#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include <absl/synchronization/mutex.h>

#include "common/base/blocking_queue.h"
#include "common/protocol/timeline.h"
#include "common/rpc/shard_link.h"
#include "worker/client/row_client.h"
#include "worker/devices/staging_area.h"

namespace gradsum {

// The real ShardClient. It has threads for each shard and direction, and one for rows, which all
// connect in the background. Its methods are for one thread.
class ParameterClient final : public ShardClient {
 public:
  struct Options {
    Layout layout;
    std::vector<Extent> buckets;
    Format wire = Format::kFloat32;
    std::shared_ptr<StagingArea> staging;
    absl::Duration connect_timeout;
    // It is called on all of those threads.
    RowClient::Emit emit;
    std::function<void(const v1::DeviceOrder&)> to_all_devices;
  };

  // `links` has one for each shard with chunks.
  ParameterClient(Options options, std::vector<std::unique_ptr<ShardLink>> links,
                  std::unique_ptr<RowClient> rows, Timeline& timeline);
  ~ParameterClient() override;

  void Push(v1::PushHeader header, const v1::BucketReady& bucket) override;
  void AbandonPushes() override;
  void Pull(uint64_t version, PullForm form) override;
  void Stage(int first, int end, PullForm form, bool is_idle) override;
  void Adopt(bool as_update) override;
  int64_t NetworkBytes(PullForm form) const override;
  void Request(RowRequest request) override { row_requests_.Push(std::move(request)); }

 private:
  struct QueuedPush {
    v1::PushHeader header;
    int bucket = 0;
  };
  struct QueuedPull {
    uint64_t version = 0;
    PullForm form = {};
  };
  struct Peer {
    std::unique_ptr<ShardLink> link;
    // How many floats the shard has.
    int64_t size = 0;
    // In the trace.
    std::string push_lane;
    std::string pull_lane;
    BlockingQueue<QueuedPush> pushes;
    BlockingQueue<QueuedPull> pulls;
  };
  struct PullProgress {
    size_t answers = 0;
    bool whole = true;
    // For each bucket, how many of its floats have come, and how many buckets are complete.
    std::vector<int64_t> floats;
    int buckets = 0;
  };
  class Sink;

  // An error or an exception in `run` becomes a ShardFault.
  void StartThread(std::function<absl::Status()> run);
  absl::Status RunPushes(Peer& peer);
  absl::Status RunPulls(Peer& peer);
  absl::Status RunRows();
  void NoteConnected();
  void NoteArrived(uint64_t version, Extent chunk);

  const Options options_;
  const Layout& layout_ = options_.layout;
  Timeline& timeline_;
  std::atomic<bool> abandoning_ = false;
  std::atomic<size_t> unconnected_;

  absl::Mutex mutex_;
  size_t open_pushes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, PullProgress> open_pulls_ ABSL_GUARDED_BY(mutex_);

  std::deque<Peer> peers_;
  const std::unique_ptr<RowClient> rows_;
  BlockingQueue<RowRequest> row_requests_;
  std::vector<std::jthread> threads_;
};

}  // namespace gradsum
