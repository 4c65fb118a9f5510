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

#include "common/layout/layout.h"
#include "common/step/timeline.h"
#include "common/wire/shard_link.h"
#include "worker/hub/events.h"

namespace gradsum {

// Moves gradients from the devices' port to the shards, and weights back, with threads for each
// shard and direction. Results and errors go to the hub's inbox. Its methods are for the hub's
// thread.
class Transfers {
 public:
  // `links` has one for each shard with chunks. Each is connected in the background, and must have
  // given its LinkConnected before any other call.
  Transfers(Layout layout, std::vector<Extent> buckets, Format wire,
            std::shared_ptr<GroupPort> port, std::vector<std::unique_ptr<ShardLink>> links,
            absl::Duration connect_timeout, HubInbox& inbox, Timeline& timeline);
  ~Transfers();

  // Queues a bucket that every device has contributed.
  void Push(v1::PushHeader header, const v1::BucketReady& bucket);

  // Forgets what is still queued, and returns once the devices may overwrite their gradients.
  void AbandonPushes();

  // Starts to stage `version`, after any pull that is under way. Gives a PullAdvanced for each
  // bucket but the last, and ends with a PullEnded.
  void Pull(uint64_t version, PullForm form);

  // What one push or pull of all chunks in `format` puts on the network.
  int64_t NetworkBytes(Format format) const;

 private:
  struct PushJob {
    v1::PushHeader header;
    int bucket = 0;
  };
  struct PullJob {
    uint64_t version = 0;
    PullForm form = {};
  };
  struct Lane {
    std::unique_ptr<ShardLink> link;
    // How many floats the shard has.
    int64_t size = 0;
    // In the trace.
    std::string push_name;
    std::string pull_name;
    BlockingQueue<PushJob> pushes;
    BlockingQueue<PullJob> pulls;
    std::vector<std::jthread> threads;
  };
  struct PullProgress {
    size_t answers = 0;
    bool whole = true;
    // How many chunks of each bucket have come, and how many buckets at the front are whole.
    std::vector<int64_t> chunks;
    size_t buckets = 0;
  };
  class Sink;

  void RunPushes(Lane& lane);
  absl::Status PushChunk(Lane& lane, PushJob job);
  void NoteStaged(uint64_t version, int64_t chunk);
  absl::Status RunPulls(Lane& lane, absl::Duration connect_timeout);

  const Layout layout_;
  const std::vector<Extent> buckets_;
  const Format wire_;
  const std::shared_ptr<GroupPort> port_;
  HubInbox& inbox_;
  Timeline& timeline_;
  std::atomic<bool> abandoning_ = false;

  absl::Mutex mutex_;
  size_t open_pushes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, PullProgress> open_pulls_ ABSL_GUARDED_BY(mutex_);

  std::deque<Lane> lanes_;
};

}  // namespace gradsum
