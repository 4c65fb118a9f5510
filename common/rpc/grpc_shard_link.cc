#include "common/rpc/grpc_shard_link.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include <grpcpp/impl/codegen/proto_utils.h>

#include "common/base/status.h"
#include "common/rpc/await_server.h"
#include "common/rpc/channel.h"
#include "common/rpc/client_stream.h"
#include "common/rpc/frame.h"

namespace gradsum {
namespace {

// Equal, small windows make the flows on a link advance together. A chunk is updated only when the
// last worker's gradient arrives, so a flow that runs ahead takes bandwidth from the slowest.
constexpr int64_t kStreamWindowBytes = 2 << 20;

class GrpcShardLink final : public ShardLink {
 public:
  GrpcShardLink(const ShardContact& contact, Layout layout, int shard,
                std::shared_ptr<const void> owner)
      : contact_(contact),
        layout_(std::move(layout)),
        shard_(shard),
        owner_(std::move(owner)),
        push_(MakeChannel(contact.address, contact.network), contact.network.credentials),
        pull_(MakeChannel(contact.address, contact.network), contact.network.credentials) {}

  absl::Status Connect(absl::Duration timeout) override {
    GRADSUM_RETURN_IF_ERROR(Named(AwaitShard(contact_, timeout, [&] { return closed_.load(); })));
    push_.Start(kPushMethod);
    pull_.Start(kPullMethod);
    // Version 0 never exists, so this only finds out whether the right shard lets us in.
    bool whole = false;
    const absl::Status status = Named(Fetch(0, v1::PullRequest::FORM_MASTER, nullptr, whole));
    return absl::IsUnavailable(status)
               ? absl::UnavailableError(absl::StrCat(
                     status.message(), "; if this recurs, check that shard's --advertise"))
               : status;
  }

  absl::Status Push(v1::PushHeader header, Bytes values) override {
    if (push_status_.ok()) push_status_ = Named(Send(header, values));
    return push_status_;
  }

  absl::StatusOr<bool> Pull(uint64_t version, PullForm form, ChunkSink& sink) override {
    bool whole = false;
    if (pull_status_.ok()) pull_status_ = Named(Fetch(version, form, &sink, whole));
    GRADSUM_RETURN_IF_ERROR(pull_status_);
    return whole;
  }

  bool uses_network() const override { return true; }

  void Close() override {
    closed_ = true;
    push_.Close();
    pull_.Close();
  }

 private:
  absl::Status Named(const absl::Status& status) const {
    if (status.ok()) return status;
    return WithContext(status, "shard ", shard_, " at ", contact_.address.ToString());
  }

  absl::Status Send(v1::PushHeader& header, Bytes values) {
    header.set_incarnation(contact_.incarnation);
    const int64_t window = PushWindow(std::ssize(values), header.shares());
    while (sent_ - taken_ >= window && asked_ > taken_) {
      v1::PushResponse response;
      if (!push_.Read(response)) return push_.Ending();
      taken_ = response.taken();
    }
    ++sent_;
    if (2 * (sent_ - asked_) >= window) {
      header.set_acknowledge(true);
      asked_ = sent_;
    }
    return push_.Write(MakeFrame(header, values, owner_)) ? absl::OkStatus() : push_.Ending();
  }

  absl::Status Fetch(uint64_t version, PullForm form, ChunkSink* sink, bool& whole) {
    v1::PullRequest request;
    request.set_incarnation(contact_.incarnation);
    request.set_version(version);
    request.set_form(form);
    if (!pull_.Write(request)) return pull_.Ending();
    for (int64_t i = 0; i < layout_.ChunksOn(shard_); ++i) {
      const int64_t chunk = layout_.placement().PartAt(shard_, i);
      grpc::ByteBuffer frame;
      if (!pull_.Read(frame)) return pull_.Ending();
      FrameReader reader(frame);
      v1::PullHeader header;
      GRADSUM_RETURN_IF_ERROR(reader.ReadHeader(header));
      if (header.version() != version || header.chunk() != chunk) {
        return absl::DataLossError("it sent a chunk that was not asked for");
      }
      if (header.superseded() || sink == nullptr) return absl::OkStatus();
      GRADSUM_RETURN_IF_ERROR(reader.ReadValues(sink->PlaceFor(chunk)));
      GRADSUM_RETURN_IF_ERROR(sink->Filled(chunk));
    }
    whole = true;
    return absl::OkStatus();
  }

  const ShardContact contact_;
  const Layout layout_;
  const int shard_;
  const std::shared_ptr<const void> owner_;
  std::atomic<bool> closed_ = false;

  // Used only by the pushing thread. The counts are of chunks since the stream began.
  ClientStream<v1::PushResponse, grpc::ByteBuffer> push_;
  absl::Status push_status_;
  int64_t sent_ = 0;
  int64_t asked_ = 0;
  int64_t taken_ = 0;

  // Used only by the pulling thread.
  ClientStream<grpc::ByteBuffer, v1::PullRequest> pull_;
  absl::Status pull_status_;
};

}  // namespace

int64_t PushWindow(int64_t chunk_bytes, int shares) {
  const int64_t bytes = std::min(kStreamWindowBytes, kShardBufferBytes / std::max(shares, 1));
  return std::max<int64_t>(bytes / chunk_bytes, 1);
}

std::unique_ptr<ShardLink> MakeGrpcShardLink(const ShardContact& contact, const Layout& layout,
                                             int shard, std::shared_ptr<const void> owner) {
  return std::make_unique<GrpcShardLink>(contact, layout, shard, std::move(owner));
}

}  // namespace gradsum
