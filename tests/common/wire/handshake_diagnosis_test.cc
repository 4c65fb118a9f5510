#include <netinet/in.h>
#include <sys/socket.h>

#include <atomic>
#include <functional>
#include <string>
#include <thread>

#include <grpcpp/security/server_credentials.h>

#include "common/base/unique_fd.h"
#include "common/wire/tls_settings.h"
#include "tests/common/wire/credentials_fixture.h"

namespace gradsum::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// Listens on loopback, and hangs up on each connection after `serve`. Without that it is frozen:
// the kernel accepts connections and nobody reads them.
class RawServer {
 public:
  explicit RawServer(const std::function<void(int)>& serve = nullptr) {
    sockaddr_in bound = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(bound);
    EXPECT_EQ(bind(listener_.get(), reinterpret_cast<sockaddr*>(&bound), size), 0);
    EXPECT_EQ(listen(listener_.get(), 16), 0);
    getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&bound), &size);
    address_.port = ntohs(bound.sin_port);
    if (!serve) return;
    thread_ = std::jthread([this, serve] {
      while (true) {
        const UniqueFd peer(accept(listener_.get(), nullptr, nullptr));
        if (!peer.valid()) return;
        serve(peer.get());
      }
    });
  }
  ~RawServer() { StopListening(); }

  void StopListening() const { shutdown(listener_.get(), SHUT_RDWR); }
  const Address& address() const { return address_; }

 private:
  UniqueFd listener_{socket(AF_INET, SOCK_STREAM, 0)};
  Address address_ = {"127.0.0.1"};
  std::jthread thread_;
};

class DiagnosisTest : public CredentialsFixture {
 protected:
  // Also checks that there is a finding exactly when gRPC can't connect.
  static std::string Diagnose(const GuardedServer& server, const Options& options) {
    const Credentials client = Load(options);
    const std::optional<std::string> finding = client.DiagnoseHandshake(server.address());
    EXPECT_EQ(server.CallWith(client).code(),
              finding ? absl::StatusCode::kUnavailable : absl::StatusCode::kOk)
        << finding.value_or("no finding");
    return finding.value_or("");
  }

  static std::string Diagnose(const Options& server, const Options& client) {
    return Diagnose(GuardedServer(Load(server)), client);
  }

  // Load would refuse a certificate that has expired, but one may do so while its server runs.
  std::string DiagnoseServerWith(const CertificateOptions& options,
                                 const std::optional<std::string>& name = std::nullopt) const {
    const Identity own = ca_.Issue("common.example", options);
    grpc::SslServerCredentialsOptions tls;
    tls.pem_key_cert_pairs.push_back({ReadFile(own.key), ReadFile(own.cert)});
    return Diagnose(GuardedServer({}, grpc::SslServerCredentials(tls)),
                    {.tls_ca = ca_.cert(), .tls_name = name});
  }

  void ExpectNoFindingAt(const Address& address) const {
    for (const Options& options : {Options(), Tls(node_)}) {
      const absl::Time start = absl::Now();
      EXPECT_EQ(Load(options).DiagnoseHandshake(address), std::nullopt);
      EXPECT_LT(absl::Now() - start, absl::Seconds(4));
    }
  }

  Identity node_ = ca_.Issue("node");
  Options ca_only_ = {.tls_ca = ca_.cert()};
};

TEST_F(DiagnosisTest, FindsNothingWhereAllIsWell) {
  EXPECT_EQ(Diagnose(Options(), {}), "");
  EXPECT_EQ(Diagnose(Tls(node_), ca_only_), "");
  EXPECT_EQ(Diagnose(Tls(node_), {.tls_ca = node_.cert}), "");
  EXPECT_EQ(Diagnose(MutualTls(node_), Tls(ca_.Issue("worker"))), "");
}

TEST_F(DiagnosisTest, TlsAgainstPlainTextAndTheReverse) {
  EXPECT_THAT(Diagnose(Options(), ca_only_), HasSubstr("uses plain text"));
  const auto asks_for_ca = AllOf(HasSubstr("at 127.0.0.1:"), HasSubstr("uses TLS"));
  EXPECT_THAT(Diagnose(Tls(node_), {}), asks_for_ca);
  EXPECT_THAT(Diagnose(MutualTls(node_), {}), asks_for_ca);
}

TEST_F(DiagnosisTest, AnUnknownCaEvenOfTheSameName) {
  for (const char* name : {"other CA", "test CA"}) {
    const CertificateAuthority other(name);
    EXPECT_THAT(Diagnose(Tls(node_), {.tls_ca = other.cert()}),
                AllOf(HasSubstr("unknown CA (CN=test CA)"), HasSubstr(other.cert())));
  }
}

TEST_F(DiagnosisTest, AWrongName) {
  EXPECT_THAT(DiagnoseServerWith({.names = "DNS:head,IP:10.0.0.1"}),
              HasSubstr("for head, 10.0.0.1, not for 127.0.0.1; give --tls-name"));
  EXPECT_THAT(DiagnoseServerWith({.names = ""}), HasSubstr("for common.example, not for"));
  EXPECT_THAT(DiagnoseServerWith({}, "head"), HasSubstr("not for head"));
}

TEST_F(DiagnosisTest, MatchesNamesAsGrpcDoes) {
  EXPECT_EQ(DiagnoseServerWith({.names = "DNS:*.job.example"}, "A.job.example"), "");
  EXPECT_NE(DiagnoseServerWith({.names = "DNS:*.job.example"}, "a.b.job.example"), "");
  EXPECT_EQ(DiagnoseServerWith({.names = "DNS:head.example"}, "head.example."), "");
  EXPECT_EQ(DiagnoseServerWith({.names = "DNS:127.0.0.1"}), "");
  EXPECT_EQ(DiagnoseServerWith({}, "::1"), "");
  EXPECT_EQ(DiagnoseServerWith({.names = ""}, "common.example"), "");
  EXPECT_NE(DiagnoseServerWith({.names = "IP:10.0.0.1"}, "common.example"), "");
}

TEST_F(DiagnosisTest, AServerCertificateThatIsOutOfDateOrOnlyForClients) {
  EXPECT_THAT(DiagnoseServerWith({.first_day = -9, .last_day = -2}), HasSubstr("expired on 20"));
  EXPECT_THAT(DiagnoseServerWith({.first_day = 2}), HasSubstr("not valid until 20"));
  EXPECT_THAT(DiagnoseServerWith({.usage = "clientAuth"}), HasSubstr("needs serverAuth"));
}

TEST_F(DiagnosisTest, AMissingOrRefusedClientCertificate) {
  const GuardedServer server(Load(MutualTls(node_)));
  EXPECT_THAT(Diagnose(server, ca_only_), HasSubstr("needs a client certificate"));
  EXPECT_THAT(Diagnose(server, Tls(CertificateAuthority("other CA").Issue("worker"))),
              AllOf(HasSubstr("refused the client certificate"), HasSubstr("from CN=other CA")));
  EXPECT_THAT(Diagnose(server, Tls(ca_.Issue("worker", {.usage = "serverAuth"}))),
              HasSubstr("clientAuth"));
}

TEST_F(DiagnosisTest, AnotherKindOfServer) {
  const RawServer server([](int peer) {
    char request[4096];
    recv(peer, request, sizeof(request), 0);
    const std::string reply = "HTTP/1.1 400 Bad Request\r\n\r\n";
    send(peer, reply.data(), reply.size(), MSG_NOSIGNAL);
  });
  for (const Options& options : {Options(), ca_only_}) {
    EXPECT_THAT(Load(options).DiagnoseHandshake(server.address()),
                testing::Optional(HasSubstr("does not speak gRPC")));
  }
}

TEST_F(DiagnosisTest, FindsNothingInAServerThatIsFrozenOrNotListening) {
  const RawServer server;
  ExpectNoFindingAt(server.address());
  server.StopListening();
  ExpectNoFindingAt(server.address());
}

// As a tunnel or proxy does while the server behind it starts.
TEST_F(DiagnosisTest, FindsNothingInAServerThatOnlyHangsUp) {
  ExpectNoFindingAt(RawServer([](int /*peer*/) {}).address());
}

TEST_F(DiagnosisTest, FindsNothingInAServerThatStopsOrFreezesAfterAskingForACertificate) {
  const TlsSettings tls = TlsSettings::Load(Tls(node_)).value();
  for (const bool freezes : {false, true}) {
    std::atomic<int> handshakes = 0;
    const RawServer server([&](int peer) {
      if (handshakes > 0) return;
      const OpenSslPtr<SSL> session(SSL_new(tls.context.get()));
      SSL_set_ssl_method(session.get(), TLS_server_method());
      SSL_set_verify(session.get(), SSL_VERIFY_PEER, nullptr);
      SSL_set_num_tickets(session.get(), 0);
      SSL_set_fd(session.get(), peer);
      SSL_set_accept_state(session.get());
      if (SSL_do_handshake(session.get()) == 1) ++handshakes;
      for (char ignored = 0; freezes && recv(peer, &ignored, 1, 0) > 0;) continue;
    });
    EXPECT_EQ(Load(Tls(node_)).DiagnoseHandshake(server.address()), std::nullopt);
    EXPECT_EQ(handshakes, 1);
  }
}

}  // namespace
}  // namespace gradsum::test
