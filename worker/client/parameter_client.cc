#include "worker/client/parameter_client.h"

#include <optional>
#include <utility>

#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/codec/wire_formats.h"
#include "common/tensor/compute_threads.h"
#include "common/tensor/guard.h"

namespace gradsum {

using Stager = StagingArea::Stager;

constexpr absl::Duration kTimeBetweenChecks = absl::Seconds(1);

// Takes one pull from one shard into the staging area.
class ParameterClient::Sink final : public ChunkSink {
 public:
  Sink(ParameterClient& client, const QueuedPull& pull)
      : client_(client),
        version_(pull.version),
        format_(PulledFormat(client.options_.wire, pull.form)) {}

  MutableBytes PlaceFor(int64_t chunk) override {
    return staging_.Incoming(client_.layout_.Chunk(chunk), format_);
  }

  absl::Status Filled(int64_t chunk) override {
    FaultPoint("pull");
    if (first_came_at_ == 0) first_came_at_ = SteadyNanos();
    const Extent extent = client_.layout_.Chunk(chunk);
    staging_.Arrived(extent);
    if (staging_.stager() != Stager::kNobody) client_.NoteArrived(version_, extent);
    return absl::OkStatus();
  }

  // 0 if nothing has come.
  int64_t first_came_at() const { return first_came_at_; }

 private:
  ParameterClient& client_;
  StagingArea& staging_ = *client_.options_.staging;
  const uint64_t version_;
  const Format format_;
  std::atomic<int64_t> first_came_at_ = 0;
};

ParameterClient::ParameterClient(Options options, std::vector<std::unique_ptr<ShardLink>> links,
                                 std::unique_ptr<RowClient> rows, Timeline& timeline)
    : options_(std::move(options)),
      timeline_(timeline),
      unconnected_(links.size() + 1),
      peers_(links.size()),
      rows_(std::move(rows)) {
  for (int64_t chunk = 0; chunk < layout_.chunks(); ++chunk) {
    peers_[layout_.placement().ShardOf(chunk)].size += layout_.Chunk(chunk).size;
  }
  for (int shard = 0; shard < std::ssize(links); ++shard) {
    Peer& peer = peers_[shard];
    peer.link = std::move(links[shard]);
    peer.push_lane = absl::StrCat("to shard ", shard);
    peer.pull_lane = absl::StrCat("from shard ", shard);
    for (int i = 0; i < peer.link->push_threads(); ++i) {
      StartThread([this, &peer] { return RunPushes(peer); });
    }
    StartThread([this, &peer] { return RunPulls(peer); });
  }
  StartThread([this] { return RunRows(); });
}

ParameterClient::~ParameterClient() {
  abandoning_ = true;
  row_requests_.Close();
  for (Peer& peer : peers_) {
    peer.pushes.Close();
    peer.pulls.Close();
    peer.link->Close();
  }
  threads_.clear();
}

void ParameterClient::StartThread(std::function<absl::Status()> run) {
  threads_.emplace_back([this, run = std::move(run)] {
    KeepOperationsOnThisThread();
    if (absl::Status status = Guard(run); !status.ok()) {
      options_.emit(ShardFault{std::move(status)});
    }
  });
}

void ParameterClient::NoteConnected() {
  if (--unconnected_ == 0) options_.emit(ShardsConnected{});
}

int64_t ParameterClient::NetworkBytes(PullForm form) const {
  int64_t bytes = 0;
  for (const Peer& peer : peers_) {
    if (peer.link->uses_network()) {
      bytes += EncodedBytes(PulledFormat(options_.wire, form), peer.size);
    }
  }
  return bytes;
}

void ParameterClient::Push(v1::PushHeader header, const v1::BucketReady& bucket) {
  const Extent extent = options_.buckets[bucket.bucket()];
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
    peers_[layout_.placement().ShardOf(chunk)].pushes.Push({header, bucket.bucket()});
  }
}

void ParameterClient::AbandonPushes() {
  abandoning_ = true;
  const auto idle = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return open_pushes_ == 0; };
  absl::MutexLock lock(&mutex_, absl::Condition(&idle));
  abandoning_ = false;
}

// It outlasts an error, since AbandonPushes waits for the queue to empty.
absl::Status ParameterClient::RunPushes(Peer& peer) {
  while (std::optional<QueuedPush> next = peer.pushes.Pop()) {
    QueuedPush& push = *next;
    absl::Status status = abandoning_ ? absl::OkStatus() : Guard([&] {
      const Timeline::Scope span(timeline_, peer.push_lane.c_str(), "push");
      const Bytes values =
          options_.staging->Outgoing(push.bucket, layout_.Chunk(push.header.chunk()),
                                     PushedFormat(options_.wire, push.header));
      GRADSUM_RETURN_IF_ERROR(peer.link->Push(std::move(push.header), values));
      FaultPoint("push");
      return absl::OkStatus();
    });
    {
      absl::MutexLock lock(&mutex_);
      --open_pushes_;
    }
    while (status.ok() && !peer.pushes.AwaitItem(kTimeBetweenChecks)) {
      status = peer.link->CheckPushes();
    }
    if (!status.ok()) options_.emit(ShardFault{std::move(status)});
  }
  return absl::OkStatus();
}

void ParameterClient::Pull(uint64_t version, PullForm form) {
  if (peers_.empty()) options_.emit(PullEnded{version, /*whole=*/true});
  for (Peer& peer : peers_) peer.pulls.Push({version, form});
}

absl::Status ParameterClient::RunPulls(Peer& peer) {
  GRADSUM_RETURN_IF_ERROR(peer.link->Connect(options_.connect_timeout));
  NoteConnected();
  while (const std::optional<QueuedPull> pull = peer.pulls.Pop()) {
    options_.staging->AwaitRoom();
    Sink sink(*this, *pull);
    GRADSUM_ASSIGN_OR_RETURN(const bool whole, peer.link->Pull(pull->version, pull->form, sink));
    if (sink.first_came_at() != 0) timeline_.Add(peer.pull_lane, "pull", sink.first_came_at());
    absl::MutexLock lock(&mutex_);
    PullProgress& progress = open_pulls_[pull->version];
    progress.whole = progress.whole && whole;
    if (++progress.answers < peers_.size()) continue;
    options_.emit(PullEnded{pull->version, progress.whole});
    open_pulls_.erase(pull->version);
  }
  return absl::OkStatus();
}

void ParameterClient::NoteArrived(uint64_t version, Extent chunk) {
  const std::vector<Extent>& buckets = options_.buckets;
  absl::MutexLock lock(&mutex_);
  PullProgress& progress = open_pulls_[version];
  progress.floats.resize(buckets.size());
  progress.floats[chunk.begin / buckets[0].size] += chunk.size;
  const int before = progress.buckets;
  int& next = progress.buckets;
  while (next < std::ssize(buckets) && progress.floats[next] == buckets[next].size) ++next;
  if (next > before) options_.emit(BucketsArrived{version, next});
}

void ParameterClient::Stage(int first, int end, PullForm form, bool is_idle) {
  const Format format = PulledFormat(options_.wire, form);
  if (options_.staging->stager() != Stager::kEveryDevice) {
    return options_.staging->Stage(first, end, format, is_idle);
  }
  v1::DeviceOrder order;
  order.mutable_stage()->set_first(first);
  order.mutable_stage()->set_end(end);
  order.mutable_stage()->set_is_encoded(format != Format::kFloat32);
  options_.to_all_devices(order);
}

void ParameterClient::Adopt(bool as_update) {
  if (options_.staging->stager() != Stager::kEveryDevice) return options_.staging->Adopt(as_update);
  v1::DeviceOrder order;
  order.mutable_adopt()->set_as_update(as_update);
  options_.to_all_devices(order);
}

absl::Status ParameterClient::RunRows() {
  GRADSUM_RETURN_IF_ERROR(rows_->Connect(options_.connect_timeout));
  NoteConnected();
  while (std::optional<RowRequest> request = row_requests_.Pop()) {
    rows_->Serve(*std::move(request), options_.emit);
  }
  return absl::OkStatus();
}

}  // namespace gradsum
