#include "common/rpc/await_server.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <thread>

#include "common/base/unique_fd.h"
#include "tests/common/rpc/credentials_fixture.h"

namespace gradsum::test {
namespace {

class AwaitServerTest : public CredentialsFixture {
 protected:
  static absl::StatusOr<Credentials> Await(const Address& address,
                                           absl::Span<const Credentials> candidates,
                                           int seconds = 60) {
    return AwaitServer(address, candidates, absl::Seconds(seconds), [] { return false; });
  }
};

TEST_F(AwaitServerTest, FindsTheCandidateThatTheServerAccepts) {
  const Credentials token = Load({.token_file = Saved("secret")});
  EXPECT_FALSE(Await(GuardedServer(token).address(), {{}, token}).value().is_plain());
  EXPECT_TRUE(Await(GuardedServer(Credentials()).address(), {token, {}}).value().is_plain());
}

TEST_F(AwaitServerTest, ListsWhatToCheckWhenTheTwoDoNotFit) {
  const GuardedServer mutual(Load(MutualTls(ca_.Issue("server"))));
  const GuardedServer plain{Credentials()};
  const Credentials no_certificate = Load({.tls_ca = ca_.cert()});
  EXPECT_THAT(Await(mutual.address(), {{}, no_certificate}), IsRefused("the same token"));
  EXPECT_THAT(Await(plain.address(), {no_certificate}), IsRefused("both use them"));
}

TEST_F(AwaitServerTest, KeepsWaitingForAFrozenServerOrATunnelThatHangsUp) {
  const UniqueFd listener(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in own = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof own;
  ASSERT_EQ(bind(listener.get(), reinterpret_cast<sockaddr*>(&own), size), 0);
  ASSERT_EQ(listen(listener.get(), 64), 0);
  getsockname(listener.get(), reinterpret_cast<sockaddr*>(&own), &size);
  const Address address = {"127.0.0.1", ntohs(own.sin_port)};
  const auto times_out = FailsWith(absl::StatusCode::kDeadlineExceeded, "nothing answered");
  EXPECT_THAT(Await(address, {Credentials()}, 2), times_out);

  const std::jthread tunnel([&] {
    while (UniqueFd(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)).valid()) {
    }
  });
  EXPECT_THAT(Await(address, {Credentials()}, 2), times_out);
  shutdown(listener.get(), SHUT_RDWR);
}

}  // namespace
}  // namespace gradsum::test
