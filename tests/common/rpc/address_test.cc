#include "common/rpc/address.h"

#include "common/rpc/grpc_shard_link.h"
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

TEST(Address, IsLoopbackOnlyWhereNoLookUpCouldSayOtherwise) {
  for (const char* host : {"localhost", "LOCALHOST", "127.0.0.1", "127.255.3.4", "::1", "::1%lo",
                           "0:0:0:0:0:0:0:1", "::ffff:127.0.0.1", "::FFFF:7f00:1"}) {
    EXPECT_TRUE(Address{host}.IsLoopback()) << host;
  }
  for (const char* host :
       {"127.evil.example", "127.0.0.1.example", "localhost.example", "127.1", "0177.0.0.1",
        "128.0.0.1", "0.0.0.0", "::", "::ffff:10.0.0.1", "::127.0.0.1", "7f00::1", ""}) {
    EXPECT_FALSE(Address{host}.IsLoopback()) << host;
  }
}

TEST(Address, KnowsTheWildcardInEverySpelling) {
  for (const char* host :
       {"0.0.0.0", "0", "0.0", "000.0.0.0", "::", "::0", "0:0:0:0:0:0:0:0", "::ffff:0.0.0.0"}) {
    EXPECT_TRUE(Address{host}.IsWildcard()) << host;
  }
  for (const char* host : {"0.0.0.1", "::1", "0.example", "localhost", ""}) {
    EXPECT_FALSE(Address{host}.IsWildcard()) << host;
  }
}

TEST(Address, AnEndpointWithoutAHostIsOnTheCoordinators) {
  const Address coordinator{"head", 7100};
  EXPECT_EQ(Resolve(v1::Endpoint(), coordinator).ToString(), "head:7100");
  EXPECT_EQ(Resolve(test::Proto<v1::Endpoint>("port: 9"), coordinator).ToString(), "head:9");
  EXPECT_EQ(Resolve(test::Proto<v1::Endpoint>("host: 'b' port: 9"), coordinator).ToString(), "b:9");
}

TEST(ConnectionsPerShard, AddUpToAboutOneForEveryFourCores) {
  EXPECT_EQ(ConnectionsPerShard(/*shards=*/1, /*cpus=*/2), 1);
  EXPECT_EQ(ConnectionsPerShard(1, 16), 4);
  EXPECT_EQ(ConnectionsPerShard(3, 128), 3);
  EXPECT_EQ(ConnectionsPerShard(64, 128), 1);
}

}  // namespace
}  // namespace gradsum
