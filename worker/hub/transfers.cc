#include "worker/hub/transfers.h"

#include <utility>

#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/tensor/compute_threads.h"
#include "common/tensor/guard.h"

namespace gradsum {

Transfers::Transfers(Layout layout, std::vector<Extent> buckets, std::shared_ptr<GroupPort> port,
                     std::vector<std::unique_ptr<ShardLink>> links, absl::Duration connect_timeout,
                     HubInbox& inbox)
    : layout_(std::move(layout)),
      buckets_(std::move(buckets)),
      port_(std::move(port)),
      inbox_(inbox),
      lanes_(links.size()) {
  for (int shard = 0; shard < std::ssize(links); ++shard) {
    Lane& lane = lanes_[shard];
    lane.link = std::move(links[shard]);
    lane.pusher = std::jthread([this, shard, &lane] { RunPushes(shard, lane); });
    lane.puller = std::jthread([this, &lane, connect_timeout] {
      if (absl::Status status = RunPulls(lane, connect_timeout); !status.ok()) {
        inbox_.Push(Trouble{std::move(status)});
      }
    });
  }
}

Transfers::~Transfers() {
  abandoning_ = true;
  for (Lane& lane : lanes_) {
    lane.pushes.Close();
    lane.pulls.Close();
    lane.link->Close();
  }
  port_->Abort();
  for (Lane& lane : lanes_) {
    lane.pusher.join();
    lane.puller.join();
  }
}

void Transfers::Push(const v1::PushHeader& header, const v1::BucketReady& bucket) {
  {
    absl::MutexLock lock(&mutex_);
    open_pushes_ += lanes_.size();
  }
  for (Lane& lane : lanes_) lane.pushes.Push({header, bucket});
}

void Transfers::AbandonPushes() {
  abandoning_ = true;
  const auto idle = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return open_pushes_ == 0; };
  absl::MutexLock lock(&mutex_, absl::Condition(&idle));
  abandoning_ = false;
}

void Transfers::RunPushes(int shard, Lane& lane) {
  KeepOperationsOnThisThread();
  while (std::optional<PushJob> job = lane.pushes.Pop()) {
    if (absl::Status status = PushChunks(shard, *lane.link, *job); !status.ok()) {
      inbox_.Push(Trouble{std::move(status)});
    }
    absl::MutexLock lock(&mutex_);
    --open_pushes_;
  }
}

absl::Status Transfers::PushChunks(int shard, ShardLink& link, PushJob& job) {
  const Extent bucket = buckets_[job.bucket.bucket()];
  job.header.set_lr_factor(job.bucket.lr_factor());
  for (int64_t chunk = bucket.begin / layout_.chunk_size();
       chunk * layout_.chunk_size() < bucket.end() && !abandoning_; ++chunk) {
    if (layout_.ShardOf(chunk) != shard) continue;
    const Extent extent = layout_.Chunk(chunk);
    job.header.set_chunk(chunk);
    job.header.clear_used();
    for (const Segment& segment : layout_.Segments(extent)) {
      *job.header.mutable_used() += job.bucket.used()[segment.tensor - job.bucket.first_tensor()];
    }
    absl::Span<const float> sum;
    GRADSUM_RETURN_IF_ERROR(Guard([&] { sum = port_->Sum(job.bucket.bucket(), extent); }));
    GRADSUM_RETURN_IF_ERROR(link.Push(job.header, sum));
    FaultPoint("push");
  }
  return absl::OkStatus();
}

void Transfers::Pull(uint64_t version) {
  for (Lane& lane : lanes_) lane.pulls.Push(version);
}

absl::Status Transfers::RunPulls(Lane& lane, absl::Duration connect_timeout) {
  KeepOperationsOnThisThread();
  GRADSUM_RETURN_IF_ERROR(lane.link->Connect(connect_timeout));
  inbox_.Push(LinkConnected{});
  while (const std::optional<uint64_t> version = lane.pulls.Pop()) {
    GRADSUM_ASSIGN_OR_RETURN(const bool whole, lane.link->Pull(*version, *this));
    absl::MutexLock lock(&mutex_);
    PullProgress& progress = open_pulls_[*version];
    progress.whole = progress.whole && whole;
    if (++progress.answers < lanes_.size()) continue;
    inbox_.Push(PullEnded{*version, progress.whole});
    open_pulls_.erase(*version);
  }
  return absl::OkStatus();
}

float* Transfers::PlaceFor(int64_t chunk) { return port_->staging() + layout_.Chunk(chunk).begin; }

absl::Status Transfers::Filled(int64_t chunk) {
  FaultPoint("pull");
  return Guard([&] { port_->Staged(layout_.Chunk(chunk)); });
}

}  // namespace gradsum
