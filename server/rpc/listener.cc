#include "server/rpc/listener.h"

#include <chrono>
#include <tuple>
#include <utility>

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/base/status.h"
#include "grpc/health/v1/health.pb.h"

namespace gradsum {

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(
    const Address& address, const Network& network,
    std::vector<std::shared_ptr<grpc::Service>> services) {
  GRADSUM_RETURN_IF_ERROR(network.credentials.CheckMayListenOn(address));
  GRADSUM_ASSIGN_OR_RETURN(auto listener, Bind(address, "--listen", network, std::move(services)));
  listener->SetReady(true);
  return listener;
}

absl::StatusOr<std::unique_ptr<Listener>> Listener::StartForProbes(const Address& address) {
  GRADSUM_ASSIGN_OR_RETURN(auto listener, Bind(address, "--health-listen", Network(), {}));
  listener->SetReady(false);
  return listener;
}

void Listener::SetReady(bool ready) {
  server_->GetHealthCheckService()->SetServingStatus("ready", ready);
}

absl::StatusOr<std::unique_ptr<Listener>> Listener::Bind(
    const Address& address, const char* flag, const Network& network,
    std::vector<std::shared_ptr<grpc::Service>> services) {
  using Intake = grpc::experimental::ExternalConnectionAcceptor;
  std::unique_ptr<Listener> listener(new Listener);
  listener->address_ = address;
  listener->services_ = std::move(services);
  if (address.host == "localhost") listener->address_.host = "127.0.0.1";
  absl::StatusOr<std::unique_ptr<Acceptor>> acceptor = Acceptor::Bind(listener->address_);
  if (!acceptor.ok()) {
    return absl::UnavailableError(
        absl::StrCat(acceptor.status().message(), "; choose another ", flag));
  }
  listener->acceptor_ = *std::move(acceptor);
  listener->address_.port = listener->acceptor_->port();

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  // Naming the health descriptor links it into the program, for reflection to find.
  std::ignore = grpc::health::v1::HealthCheckRequest::descriptor();
  grpc::ServerBuilder builder;
  ConfigureServer(builder, network);
  for (const auto& service : listener->services_) builder.RegisterService(service.get());
  const std::shared_ptr<Intake> intake = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      network.credentials.ForServer());
  listener->server_ = builder.BuildAndStart();
  if (!listener->server_) return absl::InternalError("gRPC can't start a server");
  listener->acceptor_->Start([intake](int socket, int connection) {
    Intake::NewConnectionParameters parameters = {.listener_fd = socket, .fd = connection};
    intake->HandleNewConnection(&parameters);
  });
  return listener;
}

Listener::~Listener() {
  acceptor_.reset();
  if (server_) server_->Shutdown(std::chrono::system_clock::now());
}

}  // namespace gradsum
