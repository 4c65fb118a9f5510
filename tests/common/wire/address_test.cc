#include "common/wire/address.h"

#include "common/wire/grpc_shard_link.h"
#include "gradsum/v1/coordinator.pb.h"
#include "tests/support/protos.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

TEST(Address, ReadsNamesAndBothKindsOfIpAddress) {
  for (const char* text : {"node-7.cluster:7100", "127.0.0.1:0", "[::1]:65535"}) {
    EXPECT_EQ(Address::Parse(text)->ToString(), text);
  }
  EXPECT_EQ(Address::Parse("[::1]:1")->host, "::1");
}

TEST(Address, RefusesAnythingElse) {
  for (const char* text : {"", "host", "7100", ":7100", "host:", "host:65536", "host:-1",
                           "::1:7100", "http://host:7100", "unix:/tmp/x:1", "a b:1"}) {
    EXPECT_THAT(Address::Parse(text),
                test::FailsWith(absl::StatusCode::kInvalidArgument, "HOST:PORT"))
        << text;
  }
}

TEST(Address, AnEndpointWithoutAHostIsOnTheCoordinators) {
  const Address coordinator{"head", 7100};
  EXPECT_EQ(Resolve(v1::Endpoint(), coordinator).ToString(), "head:7100");
  EXPECT_EQ(Resolve(test::Proto<v1::Endpoint>("port: 9"), coordinator).ToString(), "head:9");
  EXPECT_EQ(Resolve(test::Proto<v1::Endpoint>("host: 'b' port: 9"), coordinator).ToString(), "b:9");
}

TEST(PushWindow, KeepsAllWorkersTogetherWithinTheShardsBuffer) {
  constexpr int64_t kChunk = 1 << 16;
  for (int workers = 1; workers <= 128; ++workers) {
    EXPECT_GE(PushWindow(kChunk, workers), 1);
    EXPECT_LE(workers * PushWindow(kChunk, workers) * kChunk * 4, 32 << 20) << workers;
  }
  EXPECT_EQ(PushWindow(kChunk, 1000), 1);
}

}  // namespace
}  // namespace gradsum
