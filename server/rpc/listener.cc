#include "server/rpc/listener.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstring>
#include <tuple>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/rpc/socket_address.h"
#include "grpc/health/v1/health.pb.h"

namespace gradsum {
namespace {

using Intake = grpc::experimental::ExternalConnectionAcceptor;

// Descriptors that are left for the run's files.
constexpr rlim_t kReserve = 64;

// Returns 0 or an errno.
int Listen(const Address& address, UniqueFd& listener) {
  const SocketAddresses found = LookUp(address);
  if (!found) return EADDRNOTAVAIL;
  // A name's IPv4 address comes first, so that two servers on "localhost" collide.
  const addrinfo* chosen = found.get();
  for (const addrinfo* one = chosen; one != nullptr && chosen->ai_family != AF_INET;
       one = one->ai_next) {
    if (one->ai_family == AF_INET) chosen = one;
  }
  listener = UniqueFd(socket(chosen->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!listener.valid()) return errno;
  const auto set = [&](int level, int option, int value) {
    setsockopt(listener.get(), level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_REUSEADDR, 1);
  set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // Accepted connections inherit TCP_NODELAY.
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  const bool listens = bind(listener.get(), chosen->ai_addr, chosen->ai_addrlen) == 0 &&
                       listen(listener.get(), SOMAXCONN) == 0;
  return listens ? 0 : errno;
}

// Each worker takes several descriptors, and the usual soft limit is 1,024.
rlim_t RaiseDescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised = {limit.rlim_max, limit.rlim_max};
  return setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
}

// `flag` names the flag that gave the address.
absl::StatusOr<UniqueFd> OpenSocket(const Address& address, const char* flag) {
  UniqueFd listener;
  // A wildcard address covers IPv6 too, if the host has IPv6.
  int error = address.IsWildcard() ? Listen({"::", address.port}, listener) : EAFNOSUPPORT;
  if (error != 0 && error != EADDRINUSE) error = Listen(address, listener);
  if (error == 0) return listener;
  const char* reason =
      error == EADDRNOTAVAIL ? "the address is not one of this host's" : strerror(error);
  return absl::UnavailableError(absl::StrCat("can't listen on ", address.ToString(), ": ",
                                             error == EADDRINUSE ? "the port is in use" : reason,
                                             "; choose another ", flag));
}

int PortOf(int listener) {
  // The port is at the same place in an IPv4 address.
  sockaddr_in6 own = {};
  socklen_t size = sizeof own;
  getsockname(listener, reinterpret_cast<sockaddr*>(&own), &size);
  return ntohs(own.sin6_port);
}

// Hands each new connection to gRPC, which then owns it. `limit` is the descriptor limit.
void AcceptUntilStopped(const std::stop_token& stop, int listener, rlim_t limit,
                        const std::shared_ptr<Intake>& intake) {
  for (bool warned = false; !stop.stop_requested();) {
    const int connection = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (connection < 0) {
      if (!stop.stop_requested()) absl::SleepFor(absl::Milliseconds(20));
    } else if (static_cast<rlim_t>(connection) + kReserve < limit) {
      Intake::NewConnectionParameters parameters = {.listener_fd = listener, .fd = connection};
      intake->HandleNewConnection(&parameters);
    } else {
      // A new descriptor is the lowest free one, so few are left.
      close(connection);
      if (std::exchange(warned, true)) continue;
      LogWarning(absl::StrCat("turning connections away, as nearly all ", limit,
                              " file descriptors are in use; raise `ulimit -Hn`"));
    }
  }
}

}  // namespace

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
  std::unique_ptr<Listener> listener(new Listener);
  listener->address_ = address;
  listener->services_ = std::move(services);
  if (address.host == "localhost") listener->address_.host = "127.0.0.1";
  GRADSUM_ASSIGN_OR_RETURN(listener->socket_, OpenSocket(listener->address_, flag));
  listener->address_.port = PortOf(listener->socket_.get());

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  // Naming the health descriptor links it into the program, for reflection to find.
  std::ignore = grpc::health::v1::HealthCheckRequest::descriptor();
  grpc::ServerBuilder builder;
  ConfigureServer(builder, network);
  std::vector<QueuedService*> queued;
  for (const auto& service : listener->services_) {
    builder.RegisterService(service.get());
    if (auto* one = dynamic_cast<QueuedService*>(service.get())) queued.push_back(one);
  }
  if (!queued.empty()) listener->queue_ = std::make_unique<CallQueue>(builder.AddCompletionQueue());
  const std::shared_ptr<Intake> intake = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      network.credentials.ForServer());
  listener->server_ = builder.BuildAndStart();
  if (!listener->server_) return absl::InternalError("gRPC can't start a server");
  if (listener->queue_) listener->queue_->Start();
  for (QueuedService* service : queued) service->AcceptCalls(*listener->queue_);
  listener->accepting_ =
      std::jthread(AcceptUntilStopped, listener->socket_.get(), RaiseDescriptorLimit(), intake);
  return listener;
}

Listener::~Listener() {
  accepting_.request_stop();
  shutdown(socket_.get(), SHUT_RDWR);
  if (accepting_.joinable()) accepting_.join();
  socket_ = UniqueFd();
  if (server_) server_->Shutdown(std::chrono::system_clock::now());
  if (queue_) queue_->Drain();
}

}  // namespace gradsum
