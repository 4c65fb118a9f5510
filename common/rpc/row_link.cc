#include "common/rpc/row_link.h"

#include <utility>

#include "common/base/status.h"
#include "common/base/stop_signal.h"
#include "common/rpc/await_server.h"
#include "common/rpc/channel.h"
#include "common/rpc/client_stream.h"
#include "gradsum/v1/shard.grpc.pb.h"

namespace gradsum {
namespace {

class GrpcRowLink final : public RowLink {
 public:
  GrpcRowLink(const ShardContact& contact, int shard)
      : contact_(contact),
        shard_(shard),
        stream_(MakeChannel(contact.address, contact.network), contact.network.credentials) {}

  absl::Status Connect(absl::Duration timeout) override {
    GRADSUM_RETURN_IF_ERROR(Named(AwaitShard(contact_, timeout, [] { return StopSignal() != 0; })));
    stream_.Start(&v1::ShardService::Stub::ServeRows);
    GRADSUM_RETURN_IF_ERROR(Send({}));
    return Receive().status();
  }

  absl::Status Send(v1::ServeRowsRequest request) override {
    request.set_incarnation(contact_.incarnation);
    if (status_.ok() && !stream_.Write(request)) status_ = Named(stream_.Ending());
    return status_;
  }

  absl::StatusOr<v1::ServeRowsResponse> Receive() override {
    v1::ServeRowsResponse response;
    for (int left = std::exchange(sent_receipt_, false) ? 2 : 1; left > 0; --left) {
      if (status_.ok() && !stream_.Read(response)) status_ = Named(stream_.Ending());
    }
    GRADSUM_RETURN_IF_ERROR(status_);
    sent_receipt_ = IsLargeFetch(response);
    if (sent_receipt_) GRADSUM_RETURN_IF_ERROR(Send({}));
    return response;
  }

  bool uses_network() const override { return true; }

 private:
  absl::Status Named(const absl::Status& status) const { return AtShard(status, shard_, contact_); }

  const ShardContact contact_;
  const int shard_;
  ClientStream<v1::ServeRowsResponse, v1::ServeRowsRequest> stream_;
  absl::Status status_;
  // The response to the receipt for a large fetch is still to be read.
  bool sent_receipt_ = false;
};

}  // namespace

std::unique_ptr<RowLink> MakeGrpcRowLink(const ShardContact& contact, int shard) {
  return std::make_unique<GrpcRowLink>(contact, shard);
}

}  // namespace gradsum
