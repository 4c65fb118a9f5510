#include "server/rpc/coordinator_service.h"

#include <string>
#include <type_traits>
#include <utility>

#include <absl/strings/str_replace.h>

#include "common/rpc/address.h"
#include "common/rpc/rpc_status.h"
#include "gradsum/v1/coordinator.grpc.pb.h"

namespace gradsum {
namespace {

// Empty for a peer on this host, which others reach wherever they reach the coordinator.
std::string PeerHost(const grpc::ServerContext& context) {
  // "ipv4:10.0.0.5:4312" or "ipv6:%5B::1%5D:4312"
  const std::string uri = absl::StrReplaceAll(context.peer(), {{"%5B", "["}, {"%5D", "]"}});
  const absl::StatusOr<Address> peer = Address::Parse(uri.substr(uri.find(':') + 1));
  return peer.ok() && !peer->IsLoopback() ? peer->host : "";
}

template <typename In, typename Out>
class ServerStream final : public MessageStream<In, Out> {
 public:
  ServerStream(grpc::ServerContext& context, grpc::ServerReaderWriter<Out, In>& call)
      : context_(context), call_(call) {}

  bool Read(In& message) override {
    if (!call_.Read(&message)) return false;
    if constexpr (std::is_same_v<In, v1::ServeRequest>) {
      if (message.hello().any_host()) {
        message.mutable_hello()->mutable_endpoint()->set_host(PeerHost(context_));
      }
    }
    return true;
  }
  bool Write(const Out& message) override { return call_.Write(message); }
  void Close() override { context_.TryCancel(); }

 private:
  grpc::ServerContext& context_;
  grpc::ServerReaderWriter<Out, In>& call_;
};

class CoordinatorService final : public v1::CoordinatorService::Service {
 public:
  CoordinatorService(MemberHandlers handlers, Credentials credentials)
      : handlers_(std::move(handlers)), credentials_(std::move(credentials)) {}

  grpc::Status Introduce(grpc::ServerContext* context, const v1::IntroduceRequest* /*request*/,
                         v1::IntroduceResponse* response) override {
    if (const absl::Status status = credentials_.Check(*context); !status.ok()) {
      return ToRpc(status);
    }
    const absl::StatusOr<v1::IntroduceResponse> introduction = handlers_.introduce();
    if (introduction.ok()) *response = *introduction;
    return ToRpc(introduction.status());
  }

  grpc::Status Work(grpc::ServerContext* context,
                    grpc::ServerReaderWriter<v1::WorkResponse, v1::WorkRequest>* call) override {
    return Handle(*context, *call, handlers_.worker);
  }

  grpc::Status Serve(grpc::ServerContext* context,
                     grpc::ServerReaderWriter<v1::ServeResponse, v1::ServeRequest>* call) override {
    return Handle(*context, *call, handlers_.shard);
  }

 private:
  template <typename In, typename Out>
  grpc::Status Handle(grpc::ServerContext& context, grpc::ServerReaderWriter<Out, In>& call,
                      const std::function<void(MessageStream<In, Out>&)>& handler) {
    const absl::Status status = credentials_.Check(context);
    ServerStream stream(context, call);
    if (status.ok()) handler(stream);
    return ToRpc(status);
  }

  const MemberHandlers handlers_;
  const Credentials credentials_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeCoordinatorService(MemberHandlers handlers,
                                                      Credentials credentials) {
  return std::make_shared<CoordinatorService>(std::move(handlers), std::move(credentials));
}

}  // namespace gradsum
