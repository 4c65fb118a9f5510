#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include <absl/synchronization/mutex.h>

#include "common/layout/layout.h"
#include "common/wire/shard_link.h"
#include "worker/hub/events.h"

namespace gradsum {

// Moves gradients from the devices' port to the shards, and weights back, with a thread per shard
// and direction. Results and errors go to the hub's inbox. Its methods are for the hub's thread.
class Transfers : private ChunkSink {
 public:
  // `links` has one for each shard in use. Each is connected in the background, and must have given
  // its LinkConnected before anything is pushed.
  Transfers(Layout layout, std::vector<Extent> buckets, std::shared_ptr<GroupPort> port,
            std::vector<std::unique_ptr<ShardLink>> links, absl::Duration connect_timeout,
            HubInbox& inbox);
  ~Transfers() override;

  // Queues a bucket that every device has contributed.
  void Push(const v1::PushHeader& header, const v1::BucketReady& bucket);

  // Forgets what is still queued, and returns once the devices may overwrite their gradients.
  void AbandonPushes();

  // Starts to stage `version`, after any pull that is under way. Ends with a PullEnded.
  void Pull(uint64_t version);

 private:
  struct PushJob {
    v1::PushHeader header;
    v1::BucketReady bucket;
  };
  struct Lane {
    std::unique_ptr<ShardLink> link;
    BlockingQueue<PushJob> pushes;
    BlockingQueue<uint64_t> pulls;
    std::jthread pusher;
    std::jthread puller;
  };
  struct PullProgress {
    size_t answers = 0;
    bool whole = true;
  };

  void RunPushes(int shard, Lane& lane);
  absl::Status PushChunks(int shard, ShardLink& link, PushJob& job);
  absl::Status RunPulls(Lane& lane, absl::Duration connect_timeout);
  float* PlaceFor(int64_t chunk) override;
  absl::Status Filled(int64_t chunk) override;

  const Layout layout_;
  const std::vector<Extent> buckets_;
  const std::shared_ptr<GroupPort> port_;
  HubInbox& inbox_;
  std::atomic<bool> abandoning_ = false;

  absl::Mutex mutex_;
  size_t open_pushes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, PullProgress> open_pulls_ ABSL_GUARDED_BY(mutex_);

  std::deque<Lane> lanes_;
};

}  // namespace gradsum
