#include "server/shard/local_shard_link.h"

#include <atomic>
#include <cstring>
#include <deque>
#include <utility>

#include "common/base/status.h"
#include "server/shard/blocking_calls.h"

namespace gradsum {
namespace {

class LocalShardLink final : public ShardLink {
 public:
  explicit LocalShardLink(std::shared_ptr<Shard> shard) : shard_(std::move(shard)) {}

  absl::Status Connect(absl::Duration /*timeout*/) override { return absl::OkStatus(); }

  absl::Status Push(v1::PushHeader header, Bytes values) override {
    return PushAndWait(*shard_, header, values);
  }

  absl::StatusOr<bool> Pull(uint64_t version, PullForm form, ChunkSink& sink) override {
    const Layout& layout = shard_->layout();
    for (int64_t i = 0; i < layout.ChunksOn(shard_->index()); ++i) {
      const int64_t chunk = layout.placement().PartAt(shard_->index(), i);
      const std::optional<Bytes> weights =
          PullAndWait(*shard_, version, i, form, [&] { return closed_.load(); });
      if (!weights) return false;
      const MutableBytes place = sink.PlaceFor(chunk);
      if (place.size() != weights->size()) {
        return absl::OutOfRangeError("a pull asks for a form that this shard doesn't have");
      }
      std::memcpy(place.data(), weights->data(), place.size());
      GRADSUM_RETURN_IF_ERROR(sink.Filled(chunk));
    }
    return true;
  }

  int push_threads() const override { return shard_->threads(); }

  void Close() override { closed_ = true; }

 private:
  const std::shared_ptr<Shard> shard_;
  std::atomic<bool> closed_ = false;
};

class LocalRowLink final : public RowLink {
 public:
  explicit LocalRowLink(std::shared_ptr<Shard> shard) : shard_(std::move(shard)) {}

  absl::Status Connect(absl::Duration /*timeout*/) override { return absl::OkStatus(); }

  absl::Status Send(v1::ServeRowsRequest request) override {
    requests_.push_back(std::move(request));
    return absl::OkStatus();
  }

  // Not in Send, so that the other shards have their requests by now.
  absl::StatusOr<v1::ServeRowsResponse> Receive() override {
    v1::ServeRowsRequest request = std::move(requests_.front());
    requests_.pop_front();
    return shard_->ServeRows(std::move(request));
  }

  bool uses_network() const override { return false; }

 private:
  const std::shared_ptr<Shard> shard_;
  std::deque<v1::ServeRowsRequest> requests_;
};

}  // namespace

std::unique_ptr<RowLink> MakeLocalRowLink(std::shared_ptr<Shard> shard) {
  return std::make_unique<LocalRowLink>(std::move(shard));
}

std::unique_ptr<ShardLink> MakeLocalShardLink(std::shared_ptr<Shard> shard) {
  return std::make_unique<LocalShardLink>(std::move(shard));
}

}  // namespace gradsum
