#include "common/rpc/exchange_link.h"

#include <absl/time/clock.h>

#include "common/base/spin.h"
#include "common/base/status.h"
#include "common/protocol/exchange_table.h"
#include "common/rpc/await_server.h"
#include "common/rpc/channel.h"
#include "common/rpc/queued_call.h"

namespace gradsum {
namespace {

class GrpcExchangeLink final : public ExchangeLink {
 public:
  GrpcExchangeLink(const ShardContact& contact, int shard)
      : contact_(contact),
        shard_(shard),
        call_(MakeChannel(contact.address, contact.network), contact.network.credentials) {}

  absl::StatusOr<v1::ExchangeResponse> Exchange(v1::ExchangeRequest request,
                                                absl::FunctionRef<bool()> keeps_waiting) override {
    GRADSUM_RETURN_IF_ERROR(status_);
    if (!call_.has_started()) call_.Start("/gradsum.v1.ShardService/Exchange");
    request.set_incarnation(contact_.incarnation);
    if (!call_.Write(request)) return End();
    v1::ExchangeResponse response;
    // An exchange that was given up is answered too.
    while (response.attempt() != request.attempt()) {
      std::optional<bool> read;
      if (!SpinUntil([&] { return (read = call_.TryRead(response)).has_value(); })) {
        read = call_.ReadUntil(absl::ToChronoTime(absl::Now() + kExchangePatience), response);
      }
      if (!read && !keeps_waiting()) return v1::ExchangeResponse();
      if (read == false) return End();
    }
    if (response.sums().empty() || response.sums_size() == request.values_size()) return response;
    return Named(absl::DataLossError("its sums don't fit " + request.label()));
  }

 private:
  absl::Status End() { return status_ = Named(call_.Ending()); }

  absl::Status Named(const absl::Status& status) const { return AtShard(status, shard_, contact_); }

  const ShardContact contact_;
  const int shard_;
  QueuedCall<v1::ExchangeResponse, v1::ExchangeRequest> call_;
  absl::Status status_;
};

}  // namespace

std::unique_ptr<ExchangeLink> MakeGrpcExchangeLink(const ShardContact& contact, int shard) {
  return std::make_unique<GrpcExchangeLink>(contact, shard);
}

}  // namespace gradsum
