#include "common/wire/handshake_probe.h"

#include <openssl/err.h>

#include <optional>
#include <utility>

#include <absl/strings/ascii.h>

#include "common/wire/certificate.h"
#include "common/wire/probe_socket.h"

namespace gradsum {
namespace {

// The client's preface and an empty SETTINGS frame. A server begins with SETTINGS too.
constexpr char kGreetingBytes[] = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0";
constexpr absl::string_view kGreeting(kGreetingBytes, sizeof(kGreetingBytes) - 1);
constexpr size_t kFrameTypeOffset = 3;
constexpr char kSettingsFrame = 4;
constexpr unsigned char kAlpn[] = {2, 'h', '2'};

struct Findings {
  const std::string& name;
  TlsAnswer answer;
};

// Runs for each certificate from the root down, and ends the handshake at the first fault.
int NoteCertificate(int /*valid*/, X509_STORE_CTX* check) {
  const auto* session = static_cast<const SSL*>(
      X509_STORE_CTX_get_ex_data(check, SSL_get_ex_data_X509_STORE_CTX_idx()));
  auto& [name, answer] = *static_cast<Findings*>(SSL_get_app_data(session));
  X509* certificate = X509_STORE_CTX_get_current_cert(check);
  if (certificate == nullptr) return 0;
  answer.certificate.reset(X509_dup(certificate));
  answer.error = X509_STORE_CTX_get_error(check);
  if (answer.error == X509_V_OK && X509_STORE_CTX_get_error_depth(check) == 0 &&
      !IsFor(certificate, name)) {
    answer.error = X509_V_ERR_HOSTNAME_MISMATCH;
  }
  return answer.error == X509_V_OK ? 1 : 0;
}

int NoteCertificateRequest(SSL* /*session*/, void* answer) {
  static_cast<TlsAnswer*>(answer)->asked_for_certificate = true;
  return 1;
}

// Repeats an SSL_ call, moving bytes for it, until it succeeds or can't. OpenSSL isn't given the
// socket, because its writes raise SIGPIPE.
template <typename Call>
bool Complete(SSL* session, ProbeSocket& socket, const Call& call) {
  while (true) {
    ERR_clear_error();
    const int error = SSL_get_error(session, call());
    socket.Send(Drain(SSL_get_wbio(session)));
    if (error != SSL_ERROR_WANT_READ) return error == SSL_ERROR_NONE;
    const std::string bytes = socket.Receive();
    if (bytes.empty()) return false;
    BIO_write(SSL_get_rbio(session), bytes.data(), static_cast<int>(bytes.size()));
  }
}

}  // namespace

PlainAnswer ProbePlainText(const Address& address, absl::Time deadline) {
  std::optional<ProbeSocket> socket = ProbeSocket::Connect(address, deadline);
  if (!socket) return PlainAnswer::kNone;
  socket->Send(kGreeting);
  std::string reply;
  while (reply.size() <= kFrameTypeOffset) {
    const std::string more = socket->Receive();
    if (more.empty()) return PlainAnswer::kNone;
    reply += more;
  }
  if (reply[0] == '\0' && reply[kFrameTypeOffset] == kSettingsFrame) return PlainAnswer::kHttp2;
  // Such as HTTP/1 or SSH. Neither a frame nor a TLS alert starts with text.
  return absl::ascii_isgraph(reply[0]) ? PlainAnswer::kOtherProtocol : PlainAnswer::kNone;
}

TlsAnswer ProbeTls(const Address& address, const std::string& name, SSL_CTX& context,
                   absl::Time deadline) {
  std::optional<ProbeSocket> socket = ProbeSocket::Connect(address, deadline);
  const OpenSslPtr<SSL> owned_session(SSL_new(&context));
  SSL* session = owned_session.get();
  if (!socket || session == nullptr) return {};
  Findings findings{name};
  SSL_set_app_data(session, &findings);
  SSL_set_verify(session, SSL_VERIFY_PEER, NoteCertificate);
  SSL_set_cert_cb(session, NoteCertificateRequest, &findings.answer);
  SSL_set_alpn_protos(session, kAlpn, sizeof(kAlpn));
  if (!Address{name}.IsIp()) SSL_set_tlsext_host_name(session, name.c_str());
  SSL_set_bio(session, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));

  // In TLS 1.3 a client's handshake ends before the server has judged its certificate.
  char first = 0;
  const auto greet = [&] { return SSL_write(session, kGreeting.data(), kGreeting.size()); };
  const bool answered = Complete(session, *socket, [&] { return SSL_connect(session); }) &&
                        Complete(session, *socket, greet) &&
                        Complete(session, *socket, [&] { return SSL_read(session, &first, 1); });
  ERR_clear_error();
  findings.answer.hung_up = !answered && !socket->timed_out();
  return std::move(findings.answer);
}

}  // namespace gradsum
