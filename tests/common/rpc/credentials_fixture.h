#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include <absl/time/clock.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "common/rpc/credentials.h"
#include "gradsum/v1/coordinator.grpc.pb.h"
#include "tests/support/certificates.h"
#include "tests/support/scoped_variable.h"
#include "tests/support/scratch_dir.h"
#include "tests/support/status_matchers.h"

namespace gradsum::test {

// A real gRPC server on loopback, with one call that checks the token.
class GuardedServer : public v1::CoordinatorService::Service {
 public:
  // `transport` takes the place of that of the credentials.
  explicit GuardedServer(Credentials credentials,
                         const std::shared_ptr<grpc::ServerCredentials>& transport = nullptr)
      : credentials_(std::move(credentials)) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", transport ? transport : credentials_.ForServer(),
                             &address_.port);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
    if (!server_) throw std::runtime_error("the test's server did not start");
  }

  const Address& address() const { return address_; }

  // Calls this server on a new connection. `header` is sent as another client would send it.
  absl::Status CallWith(const Credentials& client, const std::string& header = "") const {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    const auto transport = client.ForChannel(arguments);
    const auto stub = v1::CoordinatorService::NewStub(
        grpc::CreateCustomChannel("dns:///" + address_.ToString(), transport, arguments));
    grpc::ClientContext call;
    call.set_deadline(absl::ToChronoTime(absl::Now() + absl::Seconds(30)));
    client.Sign(call);
    if (!header.empty()) call.AddMetadata("authorization", header);
    v1::IntroduceResponse response;
    const grpc::Status status = stub->Introduce(&call, {}, &response);
    return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }

 private:
  grpc::Status Introduce(grpc::ServerContext* call, const v1::IntroduceRequest* /*request*/,
                         v1::IntroduceResponse* /*response*/) override {
    const absl::Status status = credentials_.Check(*call);
    return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
  }

  Credentials credentials_;
  Address address_ = {"127.0.0.1"};
  std::unique_ptr<grpc::Server> server_;
};

class CredentialsFixture : public testing::Test {
 protected:
  using Options = Credentials::Options;

  static Credentials Load(const Options& options) { return Credentials::Load(options).value(); }

  static auto IsRefused(const std::string& text) {
    return FailsWith(absl::StatusCode::kInvalidArgument, text);
  }

  // The path of a new file.
  std::string Saved(const std::string& bytes) {
    return folder_.Write("file-" + std::to_string(++files_), bytes);
  }

  Options Tls(const Identity& own) const {
    return {.tls_ca = ca_.cert(), .tls_cert = own.cert, .tls_key = own.key};
  }

  Options MutualTls(const Identity& own) const {
    Options options = Tls(own);
    options.mutual_tls = true;
    return options;
  }

  ScopedVariable token_variable_{"GRADSUM_TOKEN", std::nullopt};
  ScratchDir folder_;
  CertificateAuthority ca_;

 private:
  int files_ = 0;
};

}  // namespace gradsum::test
