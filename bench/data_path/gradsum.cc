#include <future>
#include <utility>

#include "bench/data_path/transport.h"
#include "common/rpc/grpc_shard_link.h"
#include "common/tensor/guard.h"
#include "server/rpc/listener.h"
#include "server/rpc/shard_service.h"

namespace gradsum::bench {
namespace {

v1::ShardSetup SetupOfShard(bool sums_only) {
  v1::ShardSetup setup;
  v1::Partition& partition = *setup.mutable_partition();
  v1::TensorSpec& weights = *partition.mutable_schema()->add_parameters();
  weights.add_names("weights");
  weights.add_shape(kChunks * kChunkFloats);
  weights.set_dtype(v1::DTYPE_F32);
  partition.set_shards(1);
  partition.set_chunk_size(kChunkFloats);
  partition.set_sums_only(sums_only);
  setup.mutable_optimizer()->set_algorithm(v1::ALGORITHM_ADAMW);
  auto& settings = *setup.mutable_optimizer()->mutable_defaults();
  settings.set_lr(1e-3);
  settings.set_beta1(0.9);
  settings.set_beta2(0.999);
  settings.set_eps(1e-8);
  settings.set_weight_decay(0.01);
  return setup;
}

class Gradsum final : public Transport, private ChunkSink {
 public:
  Gradsum(Network network, int connections, bool sums_only)
      : network_(std::move(network)), connections_(connections), setup_(SetupOfShard(sums_only)) {}

  int Listen() override {
    shard_ = ValueOrThrow(Shard::Create(setup_, [](const v1::ServeRequest&) {}));
    const ShardGate gate = {network_.credentials, [this] { return shard_; }};
    listener_ = ValueOrThrow(Listener::Start({"127.0.0.1"}, network_, {MakeShardService(gate)}));
    return listener_->address().port;
  }

  void Connect(int port) override {
    const Layout layout = ValueOrThrow(Layout::Create(setup_.partition()));
    link_ = MakeGrpcShardLink({{"127.0.0.1", port}, network_}, layout, 0, nullptr, connections_);
    ThrowIfError(link_->Connect(absl::Seconds(30)));
    // A shard that runs the optimizer takes the first push as its starting weights.
    version_ = layout.sums_only() ? 1 : 0;
  }

  void RoundTrip() override {
    v1::PushHeader header;
    header.set_base(version_);
    header.set_attempt(++version_);
    header.set_shares(1);
    header.set_lr_factor(1);
    header.set_used("\1");
    std::atomic<int64_t> next = 0;
    std::vector<std::future<void>> pushers(link_->push_threads());
    for (std::future<void>& pusher : pushers) {
      pusher = std::async(std::launch::async, [&, header]() mutable {
        for (int64_t chunk = next++; chunk < kChunks; chunk = next++) {
          header.set_chunk(chunk);
          ThrowIfError(
              link_->Push(header, BytesOf({&outgoing_[chunk * kChunkFloats], kChunkFloats})));
        }
      });
    }
    if (!ValueOrThrow(link_->Pull(version_, v1::PullRequest::FORM_UPDATE, *this))) {
      throw std::runtime_error("the shard has dropped a step");
    }
    for (std::future<void>& pusher : pushers) pusher.get();
  }

 private:
  MutableBytes PlaceFor(int64_t chunk) override {
    return MutableBytesOf({&incoming_[chunk * kChunkFloats], kChunkFloats});
  }
  absl::Status Filled(int64_t /*chunk*/) override { return absl::OkStatus(); }

  const Network network_;
  const int connections_;
  const v1::ShardSetup setup_;
  std::shared_ptr<Shard> shard_;
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<ShardLink> link_;
  uint64_t version_ = 0;
};

}  // namespace

std::unique_ptr<Transport> MakeGradsum(const Network& network, int connections, bool sums_only) {
  return std::make_unique<Gradsum>(network, connections, sums_only);
}

}  // namespace gradsum::bench
