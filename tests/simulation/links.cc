#include "tests/simulation/links.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace gradsum::simulation {

// Answers a push at once, and lets it reach the shard whenever the schedule likes.
class Links::SlowRowLink final : public RowLink {
 public:
  explicit SlowRowLink(Peer& peer) : peer_(peer) {}

  absl::Status Connect(absl::Duration /*timeout*/) override { return absl::OkStatus(); }
  absl::Status Send(v1::ServeRowsRequest request) override {
    requests_.push_back(std::move(request));
    return absl::OkStatus();
  }
  absl::StatusOr<v1::ServeRowsResponse> Receive() override {
    v1::ServeRowsRequest request = std::move(requests_.front());
    requests_.pop_front();
    if (!request.has_push()) return peer_.shard->ServeRows(std::move(request));
    peer_.sent_rows.push_back(std::move(request));
    return v1::ServeRowsResponse();
  }
  bool uses_network() const override { return false; }

 private:
  Peer& peer_;
  std::deque<v1::ServeRowsRequest> requests_;
};

Links::Links(const v1::Partition& partition, const std::vector<std::shared_ptr<Shard>>& shards,
             Schedule& schedule, Staging staging, RowClient::Emit emit)
    : schedule_(schedule),
      staging_(std::move(staging)),
      emit_(std::move(emit)),
      layout_(Layout::Create(partition).value()) {
  std::map<int, std::unique_ptr<RowLink>> row_links;
  for (const std::shared_ptr<Shard>& shard : shards) {
    Peer& peer = peers_.emplace_back(Peer{shard, schedule.AnySpeed()});
    if (!layout_.HasRowsOn(shard->index())) continue;
    row_links[shard->index()] = std::make_unique<SlowRowLink>(peer);
  }
  rows_ = std::make_unique<RowClient>(layout_, partition.schema(), std::move(row_links));
  emit_(ShardsConnected{});
}

void Links::OfferActions(bool dead) {
  for (Peer& peer : peers_) {
    if (!peer.sent.empty()) {
      schedule_.Offer(peer.speed, [this, &peer] {
        const auto [header, value] = schedule_.Deliver(peer.sent, /*may_repeat=*/true);
        const auto owner = std::make_shared<float>(value);
        Require(peer.shard->Push(header, BytesOf({owner.get(), 1}), owner));
      });
    }
    if (!peer.sent_rows.empty()) {
      schedule_.Offer(peer.speed, [this, &peer] {
        Require(peer.shard->ServeRows(schedule_.Deliver(peer.sent_rows, true)).status());
      });
    }
    if (dead) continue;
    if (!peer.queued.empty()) {
      schedule_.Offer(peer.speed, [this, &peer] {
        const v1::PushHeader header = schedule_.Deliver(peer.queued, /*may_repeat=*/false);
        peer.sent.emplace_back(header, staging_.outgoing()[header.chunk()]);
      });
    }
    if (peer.pulls.empty()) continue;
    if (!peer.answer) {
      schedule_.Offer(peer.speed, [&peer] {
        peer.answer = std::make_shared<Answer>();
        peer.shard->Pull(peer.pulls.front().first, peer.next_index, peer.pulls.front().second,
                         [answer = peer.answer](auto chunk) { answer->emplace(chunk); });
      });
    } else if (peer.answer->has_value()) {
      schedule_.Offer(peer.speed, [this, &peer] { TakeAnswer(peer); });
    }
  }
  if (dead || row_requests_.empty()) return;
  schedule_.Offer(peers_[0].speed, [this] {
    RowRequest request = std::move(row_requests_.front());
    row_requests_.pop_front();
    rows_->Serve(std::move(request), emit_);
  });
}

// The bytes are read only now, as a real link's are, so they may be a later version's.
void Links::TakeAnswer(Peer& peer) {
  const int shard = peer.shard->index();
  const std::optional<Bytes> chunk = std::exchange(peer.answer, nullptr)->value_or(std::nullopt);
  const uint64_t version = peer.pulls.front().first;
  auto& [answers, whole, arrived] = pulls_[version];
  if (chunk) {
    const int64_t part = layout_.placement().PartAt(shard, peer.next_index++);
    std::memcpy(&on_host_[part], chunk->data(), sizeof(float));
    arrived[part] = true;
    const auto buckets = static_cast<int>(std::ranges::find(arrived, false) - arrived.begin());
    if (buckets > part) emit_(BucketsArrived{version, buckets});
    if (peer.next_index < layout_.ChunksOn(shard)) return;
  }
  peer.pulls.pop_front();
  peer.next_index = 0;
  whole = whole && chunk.has_value();
  if (++answers < layout_.ShardsWithChunks()) return;
  if (!whole) schedule_.Note("superseded pulls");
  emit_(PullEnded{version, whole});
  pulls_.erase(version);
}

void Links::Push(v1::PushHeader header, const v1::BucketReady& bucket) {
  header.set_lr_factor(bucket.lr_factor());
  header.set_used(bucket.used());
  for (int chunk = 0; chunk < kDense; ++chunk) {
    header.set_chunk(chunk);
    peers_[layout_.placement().ShardOf(chunk)].queued.push_back(header);
  }
}

void Links::Stage(int first, int end, v1::PullRequest::Form /*form*/, bool is_idle) {
  if (!is_idle) schedule_.Note("buckets staged during backward");
  std::copy(&on_host_[first], on_host_.data() + end, &(*staging_.incoming)[first]);
}

void Links::AbandonPushes() {
  for (Peer& peer : peers_) peer.queued.clear();
}

void Links::Pull(uint64_t version, v1::PullRequest::Form form) {
  for (int i = 0; i < layout_.ShardsWithChunks(); ++i) peers_[i].pulls.emplace_back(version, form);
}

}  // namespace gradsum::simulation
