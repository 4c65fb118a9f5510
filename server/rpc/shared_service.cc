#include "server/rpc/shared_service.h"

#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "common/base/shared_memory.h"
#include "common/base/status.h"
#include "common/codec/wire_formats.h"
#include "common/protocol/socket_stream.h"
#include "common/rpc/handover.h"
#include "common/tensor/compute_threads.h"
#include "server/shard/blocking_calls.h"
#include "server/shard/local_shard_link.h"

namespace gradsum {
namespace {

// A GPU worker starts on its copies after each such run of chunks.
constexpr int64_t kChunksPerProgress = 16;

// Serves one worker on threads of its own: several that take turns at reading a push and then sum
// and update side by side, and one that writes the weights.
class SharedMemoryServer final : private ChunkSink {
 public:
  SharedMemoryServer(const std::shared_ptr<Shard>& shard, MutableBytes memory,
                     HandoverSockets sockets)
      : shard_(*shard),
        link_(MakeLocalShardLink(shard)),
        memory_(memory),
        pushes_(std::move(sockets.pushes)),
        pulls_(std::move(sockets.pulls)) {
    for (int i = 0; i <= shard_.threads(); ++i) {
      threads_.emplace_back([this, i] {
        KeepOperationsOnThisThread();
        const absl::Status status = i == 0 ? ServePulls() : ServePushes();
        absl::MutexLock lock(&mutex_);
        if (!ending_) ending_ = status;
      });
    }
  }
  ~SharedMemoryServer() override {
    pushes_.Close();
    pulls_.Close();
    link_->Close();
    threads_.clear();
  }

  absl::Status AwaitEnd(absl::FunctionRef<bool()> cancelled) {
    const auto ended = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return ending_.has_value(); };
    absl::MutexLock lock(&mutex_);
    while (!cancelled() &&
           !mutex_.AwaitWithTimeout(absl::Condition(&ended), absl::Milliseconds(200))) {
    }
    return ending_.value_or(absl::OkStatus());
  }

 private:
  absl::StatusOr<MutableBytes> Part(int64_t offset, size_t size) const {
    const auto begin = static_cast<size_t>(offset);
    if (begin > memory_.size() || size > memory_.size() - begin) {
      return absl::OutOfRangeError("a worker names a place outside its memory");
    }
    return memory_.subspan(begin, size);
  }

  bool ReadPush(v1::SharedPush& push) {
    absl::MutexLock turn(&reading_);
    return pushes_.Read(push);
  }

  absl::Status ServePushes() {
    for (v1::SharedPush push; ReadPush(push);) {
      GRADSUM_ASSIGN_OR_RETURN(const size_t bytes, shard_.PushedBytes(push.header()));
      GRADSUM_ASSIGN_OR_RETURN(const Bytes values, Part(push.offset(), bytes));
      GRADSUM_RETURN_IF_ERROR(PushAndWait(shard_, push.header(), values));
    }
    return absl::OkStatus();
  }

  absl::Status ServePulls() {
    for (v1::SharedPull pull; pulls_.Read(pull);) {
      const v1::PullRequest& request = pull.request();
      format_ = PulledFormat(shard_.wire(), request.form());
      GRADSUM_ASSIGN_OR_RETURN(array_,
                               Part(pull.offset(), EncodedBytes(format_, shard_.layout().size())));
      progress_.Clear();
      GRADSUM_ASSIGN_OR_RETURN(const bool whole,
                               link_->Pull(request.version(), request.form(), *this));
      progress_.set_superseded(!whole);
      if (!whole) pulls_.Write(progress_);
    }
    return absl::OkStatus();
  }

  MutableBytes PlaceFor(int64_t chunk) override {
    const Extent extent = shard_.layout().Chunk(chunk);
    return array_.subspan(EncodedBytes(format_, extent.begin), EncodedBytes(format_, extent.size));
  }

  absl::Status Filled(int64_t /*chunk*/) override {
    progress_.set_chunks(progress_.chunks() + 1);
    if (progress_.chunks() % kChunksPerProgress == 0 ||
        progress_.chunks() == shard_.layout().ChunksOn(shard_.index())) {
      pulls_.Write(progress_);
    }
    return absl::OkStatus();
  }

  Shard& shard_;
  const std::unique_ptr<ShardLink> link_;
  const MutableBytes memory_;

  absl::Mutex reading_;
  SocketStream<v1::SharedPush, v1::SharedPush> pushes_;

  // The pull under way.
  SocketStream<v1::SharedPull, v1::SharedPullProgress> pulls_;
  Format format_ = Format::kFloat32;
  MutableBytes array_;
  v1::SharedPullProgress progress_;

  absl::Mutex mutex_;
  std::optional<absl::Status> ending_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::jthread> threads_;
};

}  // namespace

absl::Status ServeThroughMemory(const std::shared_ptr<Shard>& shard,
                                absl::FunctionRef<void(const v1::MapMemoryResponse&)> respond,
                                absl::FunctionRef<bool()> cancelled) {
  GRADSUM_ASSIGN_OR_RETURN(const HandoverSocket handover, HandoverSocket::Listen());
  v1::MapMemoryResponse offer;
  offer.set_socket(handover.name());
  respond(offer);
  GRADSUM_ASSIGN_OR_RETURN(HandoverSocket::Received received, handover.Receive(cancelled));
  GRADSUM_ASSIGN_OR_RETURN(const UniqueFd lock, LockHandedMemory(received.memory));
  GRADSUM_ASSIGN_OR_RETURN(const auto memory, SharedMemory::Map(std::move(received.memory)));
  SharedMemoryServer server(shard, memory->bytes(), std::move(received.sockets));
  respond({});
  return server.AwaitEnd(cancelled);
}

}  // namespace gradsum
