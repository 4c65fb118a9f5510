#include <string>

#include <google/protobuf/descriptor.h>

#include "common/rpc/queued_call.h"
#include "server/rpc/coordinator_service.h"
#include "server/rpc/listener.h"
#include "server/rpc/shard_service.h"
#include "tests/support/certificates.h"
#include "tests/support/scratch_dir.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

// The methods come from the schema, so that one added later is covered too.
TEST(TokenTest, BesideTlsFilesEveryCallButHealthNeedsIt) {
  const test::ScratchDir dir;
  const test::CertificateAuthority authority;
  const test::Identity own = authority.Issue("server");
  const Network network = {
      Credentials::Load(
          {.token_file = dir.Write("token", "secret"), .tls_cert = own.cert, .tls_key = own.key})
          .value()};
  const Network client = {Credentials::Load({.tls_ca = authority.cert()}).value()};
  // With no handlers and no shard: a call that got past the check would crash.
  const ShardGate gate = {network.credentials};
  const auto listener = Listener::Start({"127.0.0.1"}, network,
                                        {MakeCoordinatorService({}, network.credentials),
                                         MakeShardService(gate), MakeStateService(gate)})
                            .value();
  const auto call = [&](const std::string& method) {
    QueuedCall<v1::Done, v1::Done> stream(MakeChannel(listener->address(), client),
                                          client.credentials);
    stream.Start(method);
    stream.Write(v1::Done());
    v1::Done answer;
    return stream.Read(answer) ? absl::OkStatus() : stream.Ending();
  };

  int methods = 0;
  for (const auto* file : {v1::Done::descriptor()->file(), v1::ChunkState::descriptor()->file()}) {
    for (int i = 0; i < file->service_count(); ++i) {
      const google::protobuf::ServiceDescriptor& service = *file->service(i);
      for (int j = 0; j < service.method_count(); ++j, ++methods) {
        EXPECT_THAT(call(absl::StrCat("/", service.full_name(), "/", service.method(j)->name())),
                    test::FailsWith(absl::StatusCode::kUnauthenticated, "token"));
      }
    }
  }
  EXPECT_GE(methods, 7);
  EXPECT_THAT(call("/grpc.health.v1.Health/Check"), test::IsOk());
}

}  // namespace
}  // namespace gradsum
