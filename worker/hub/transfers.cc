#include "worker/hub/transfers.h"

#include <optional>
#include <utility>

#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/step/wire_formats.h"
#include "common/tensor/compute_threads.h"
#include "common/tensor/guard.h"

namespace gradsum {

// Takes one pull from one shard into the port.
class Transfers::Sink final : public ChunkSink {
 public:
  Sink(Transfers& transfers, const PullJob& job)
      : transfers_(transfers),
        version_(job.version),
        format_(PulledFormat(transfers.wire_, job.form)) {}

  MutableBytes PlaceFor(int64_t chunk) override {
    return transfers_.port_->Incoming(transfers_.layout_.Chunk(chunk), format_);
  }
  absl::Status Filled(int64_t chunk) override {
    FaultPoint("pull");
    if (!began_) began_ = SteadyNanos();
    GRADSUM_RETURN_IF_ERROR(
        Guard([&] { transfers_.port_->Arrived(transfers_.layout_.Chunk(chunk), format_); }));
    transfers_.NoteStaged(version_, chunk);
    return absl::OkStatus();
  }

  // When the first chunk came.
  std::optional<int64_t> began() const { return began_; }

 private:
  Transfers& transfers_;
  const uint64_t version_;
  const Format format_;
  std::optional<int64_t> began_;
};

Transfers::Transfers(Layout layout, std::vector<Extent> buckets, Format wire,
                     std::shared_ptr<GroupPort> port, std::vector<std::unique_ptr<ShardLink>> links,
                     absl::Duration connect_timeout, HubInbox& inbox, Timeline& timeline)
    : layout_(std::move(layout)),
      buckets_(std::move(buckets)),
      wire_(wire),
      port_(std::move(port)),
      inbox_(inbox),
      timeline_(timeline),
      lanes_(links.size()) {
  for (int64_t chunk = 0; chunk < layout_.chunks(); ++chunk) {
    lanes_[layout_.ShardOf(chunk)].size += layout_.Chunk(chunk).size;
  }
  for (int shard = 0; shard < std::ssize(links); ++shard) {
    Lane& lane = lanes_[shard];
    lane.link = std::move(links[shard]);
    lane.push_name = absl::StrCat("to shard ", shard);
    lane.pull_name = absl::StrCat("from shard ", shard);
    for (int i = 0; i < lane.link->push_threads(); ++i) {
      lane.threads.emplace_back([this, &lane] { RunPushes(lane); });
    }
    lane.threads.emplace_back([this, &lane, connect_timeout] {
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
  for (Lane& lane : lanes_) lane.threads.clear();
}

int64_t Transfers::NetworkBytes(Format format) const {
  int64_t bytes = 0;
  for (const Lane& lane : lanes_) {
    if (lane.link->uses_network()) bytes += EncodedBytes(format, lane.size);
  }
  return bytes;
}

void Transfers::Push(v1::PushHeader header, const v1::BucketReady& bucket) {
  const Extent extent = buckets_[bucket.bucket()];
  const int64_t first = extent.begin / layout_.chunk_size();
  const int64_t end = (extent.end() - 1) / layout_.chunk_size() + 1;
  {
    absl::MutexLock lock(&mutex_);
    open_pushes_ += end - first;
  }
  header.set_lr_factor(bucket.lr_factor());
  for (int64_t chunk = first; chunk < end; ++chunk) {
    header.set_chunk(chunk);
    header.clear_used();
    for (const Segment& segment : layout_.Segments(layout_.Chunk(chunk))) {
      *header.mutable_used() += bucket.used()[segment.tensor - bucket.first_tensor()];
    }
    lanes_[layout_.ShardOf(chunk)].pushes.Push({header, bucket.bucket()});
  }
}

void Transfers::AbandonPushes() {
  abandoning_ = true;
  const auto idle = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return open_pushes_ == 0; };
  absl::MutexLock lock(&mutex_, absl::Condition(&idle));
  abandoning_ = false;
}

void Transfers::RunPushes(Lane& lane) {
  KeepOperationsOnThisThread();
  while (std::optional<PushJob> job = lane.pushes.Pop()) {
    absl::Status status = abandoning_ ? absl::OkStatus() : PushChunk(lane, *std::move(job));
    if (!status.ok()) inbox_.Push(Trouble{std::move(status)});
    absl::MutexLock lock(&mutex_);
    --open_pushes_;
  }
}

absl::Status Transfers::PushChunk(Lane& lane, PushJob job) {
  const Timeline::Scope span(timeline_, lane.push_name, "push");
  Bytes values;
  GRADSUM_RETURN_IF_ERROR(Guard([&] {
    values = port_->Outgoing(job.bucket, layout_.Chunk(job.header.chunk()),
                             PushedFormat(wire_, job.header));
  }));
  GRADSUM_RETURN_IF_ERROR(lane.link->Push(std::move(job.header), values));
  FaultPoint("push");
  return absl::OkStatus();
}

void Transfers::Pull(uint64_t version, PullForm form) {
  if (lanes_.empty()) inbox_.Push(PullEnded{version, /*whole=*/true});
  for (Lane& lane : lanes_) lane.pulls.Push({version, form});
}

void Transfers::NoteStaged(uint64_t version, int64_t chunk) {
  const int64_t chunks_in_bucket = buckets_[0].size / layout_.chunk_size();
  if (buckets_.size() == 1) return;
  absl::MutexLock lock(&mutex_);
  PullProgress& progress = open_pulls_[version];
  progress.chunks.resize(buckets_.size());
  ++progress.chunks[chunk / chunks_in_bucket];
  while (progress.buckets + 1 < buckets_.size() &&
         progress.chunks[progress.buckets] == chunks_in_bucket) {
    inbox_.Push(PullAdvanced{version, buckets_[progress.buckets++].end()});
  }
}

absl::Status Transfers::RunPulls(Lane& lane, absl::Duration connect_timeout) {
  KeepOperationsOnThisThread();
  GRADSUM_RETURN_IF_ERROR(lane.link->Connect(connect_timeout));
  inbox_.Push(LinkConnected{});
  while (const std::optional<PullJob> job = lane.pulls.Pop()) {
    Sink sink(*this, *job);
    GRADSUM_ASSIGN_OR_RETURN(const bool whole, lane.link->Pull(job->version, job->form, sink));
    if (const auto began = sink.began()) timeline_.Add(lane.pull_name, "pull", *began);
    absl::MutexLock lock(&mutex_);
    PullProgress& progress = open_pulls_[job->version];
    progress.whole = progress.whole && whole;
    if (++progress.answers < lanes_.size()) continue;
    inbox_.Push(PullEnded{job->version, progress.whole});
    open_pulls_.erase(job->version);
  }
  return absl::OkStatus();
}

}  // namespace gradsum
