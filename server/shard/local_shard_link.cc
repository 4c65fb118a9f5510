#include "server/shard/local_shard_link.h"

#include <atomic>
#include <utility>

#include "common/base/status.h"
#include "server/shard/shard.h"

namespace gradsum {
namespace {

class LocalShardLink final : public ShardLink {
 public:
  LocalShardLink(std::shared_ptr<Shard> shard, bool pull_to_host)
      : shard_(std::move(shard)), pull_to_host_(pull_to_host) {}

  absl::Status Connect(absl::Duration /*timeout*/) override { return absl::OkStatus(); }

  absl::Status Push(v1::PushHeader header, Bytes values) override {
    return shard_->Push(header, values);
  }

  absl::StatusOr<bool> Pull(uint64_t version, PullForm form, ChunkSink& sink) override {
    const Layout& layout = shard_->layout();
    for (int64_t chunk = shard_->index(); chunk < layout.chunks(); chunk += layout.shards()) {
      const std::optional<int> slot =
          shard_->AwaitChunk(version, chunk, [&] { return closed_.load(); });
      if (!slot) return false;
      GRADSUM_RETURN_IF_ERROR(
          shard_->Copy(shard_->Weights(*slot, chunk, form), sink.PlaceFor(chunk), pull_to_host_));
      GRADSUM_RETURN_IF_ERROR(sink.Filled(chunk));
    }
    return true;
  }

  int push_threads() const override { return shard_->threads(); }

  void Close() override { closed_ = true; }

 private:
  const std::shared_ptr<Shard> shard_;
  const bool pull_to_host_;
  std::atomic<bool> closed_ = false;
};

}  // namespace

std::unique_ptr<ShardLink> MakeLocalShardLink(std::shared_ptr<Shard> shard, bool pull_to_host) {
  return std::make_unique<LocalShardLink>(std::move(shard), pull_to_host);
}

}  // namespace gradsum
