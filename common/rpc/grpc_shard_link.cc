#include "common/rpc/grpc_shard_link.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <future>
#include <utility>
#include <vector>

#include "common/base/blocking_queue.h"
#include "common/base/status.h"
#include "common/rpc/await_server.h"
#include "common/rpc/channel.h"
#include "common/rpc/frame.h"
#include "common/rpc/queued_call.h"

namespace gradsum {
namespace {

// A call on a connection of its own, and the error that has ended it.
template <typename In, typename Out>
struct Connection {
  explicit Connection(const ShardContact& contact)
      : call(MakeChannel(contact.address, contact.network), contact.network.credentials) {}

  QueuedCall<In, Out> call;
  absl::Status status;
};
using PushConnection = Connection<v1::PushResponse, grpc::ByteBuffer>;
using PullConnection = Connection<grpc::ByteBuffer, v1::PullRequest>;

class GrpcShardLink final : public ShardLink {
 public:
  GrpcShardLink(const ShardContact& contact, Layout layout, int shard,
                std::shared_ptr<const void> owner, int connections)
      : contact_(contact), layout_(std::move(layout)), shard_(shard), owner_(std::move(owner)) {
    for (int i = 0; i < std::clamp<int64_t>(layout_.ChunksOn(shard), 1, connections); ++i) {
      idle_pushes_.Push(&pushes_.emplace_back(contact));
      pulls_.emplace_back(contact);
    }
  }

  absl::Status Connect(absl::Duration timeout) override {
    GRADSUM_RETURN_IF_ERROR(Named(AwaitShard(contact_, timeout, [&] { return closed_.load(); })));
    for (PushConnection& push : pushes_) push.call.Start(kPushMethod);
    for (PullConnection& pull : pulls_) pull.call.Start(kPullMethod);
    // Version 0 never exists, so this only finds out whether the right shard lets us in.
    const absl::Status status = Named(Fetch(0, 0, v1::PullRequest::FORM_MASTER, nullptr).status());
    return absl::IsUnavailable(status)
               ? absl::UnavailableError(absl::StrCat(
                     status.message(), "; if this recurs, check that shard's --advertise"))
               : status;
  }

  absl::Status Push(v1::PushHeader header, Bytes values) override {
    header.set_incarnation(contact_.incarnation);
    return OnIdleConnection(
        [&](auto& call) { return call.Write(MakeFrame(header, values, owner_)); });
  }

  // The shard never answers a push, so a read ends only with the call.
  absl::Status CheckPushes() override {
    for (size_t i = 0; i < pushes_.size(); ++i) {
      GRADSUM_RETURN_IF_ERROR(OnIdleConnection([](auto& call) {
        v1::PushResponse unused;
        return !call.TryRead(unused).has_value();
      }));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Pull(uint64_t version, PullForm form, ChunkSink& sink) override {
    const auto pull_on = [&](int connection) {
      absl::Status& status = pulls_[connection].status;
      if (!status.ok()) return false;
      const absl::StatusOr<bool> whole = Fetch(connection, version, form, &sink);
      status = Named(whole.status());
      return whole.value_or(false);
    };
    std::vector<std::future<bool>> others;
    for (int connection = 1; connection < std::ssize(pulls_); ++connection) {
      others.push_back(std::async(std::launch::async, pull_on, connection));
    }
    bool whole = pull_on(0);
    for (std::future<bool>& other : others) whole = other.get() && whole;
    for (const PullConnection& pull : pulls_) GRADSUM_RETURN_IF_ERROR(pull.status);
    return whole;
  }

  int push_threads() const override { return static_cast<int>(pushes_.size()); }
  bool uses_network() const override { return true; }

  void Close() override {
    closed_ = true;
    for (PushConnection& push : pushes_) push.call.Close();
    for (PullConnection& pull : pulls_) pull.call.Close();
  }

 private:
  absl::Status Named(const absl::Status& status) const { return AtShard(status, shard_, contact_); }

  // Takes the connection that has been idle longest. `use` returns false if its call has ended.
  absl::Status OnIdleConnection(const auto& use) {
    PushConnection* const push = idle_pushes_.Pop().value_or(nullptr);
    if (push->status.ok() && !use(push->call)) push->status = Named(push->call.Ending());
    absl::Status status = push->status;
    idle_pushes_.Push(push);
    return status;
  }

  // The connections take the shard's chunks in turn.
  absl::StatusOr<bool> Fetch(int connection, uint64_t version, PullForm form, ChunkSink* sink) {
    auto& call = pulls_[connection].call;
    v1::PullRequest request;
    request.set_incarnation(contact_.incarnation);
    request.set_version(version);
    request.set_form(form);
    request.set_first(connection);
    request.set_stride(static_cast<int>(pulls_.size()));
    if (!call.Write(request)) return call.Ending();
    for (int64_t i = connection; i < layout_.ChunksOn(shard_); i += request.stride()) {
      const int64_t chunk = layout_.placement().PartAt(shard_, i);
      grpc::ByteBuffer frame;
      if (!call.Read(frame)) return call.Ending();
      FrameReader reader(frame);
      v1::PullHeader header;
      GRADSUM_RETURN_IF_ERROR(reader.ReadHeader(header));
      if (header.version() != version || header.chunk() != chunk) {
        return absl::DataLossError("it sent a chunk that was not asked for");
      }
      if (header.superseded() || sink == nullptr) return false;
      const MutableBytes place = sink->PlaceFor(chunk);
      GRADSUM_ASSIGN_OR_RETURN(const Fragments values, reader.ReadValues(place.size()));
      values.CopyTo(place.data());
      GRADSUM_RETURN_IF_ERROR(sink->Filled(chunk));
    }
    return true;
  }

  const ShardContact contact_;
  const Layout layout_;
  const int shard_;
  const std::shared_ptr<const void> owner_;
  std::atomic<bool> closed_ = false;
  std::deque<PushConnection> pushes_;
  BlockingQueue<PushConnection*> idle_pushes_;
  std::deque<PullConnection> pulls_;
};

}  // namespace

int ConnectionsPerShard(int shards, int cpus) {
  constexpr int kMostInAll = 8;
  return (std::clamp(cpus / 4, 1, kMostInAll) + shards - 1) / shards;
}

std::unique_ptr<ShardLink> MakeGrpcShardLink(const ShardContact& contact, const Layout& layout,
                                             int shard, std::shared_ptr<const void> owner,
                                             int connections) {
  return std::make_unique<GrpcShardLink>(contact, layout, shard, std::move(owner), connections);
}

}  // namespace gradsum
