#include "common/wire/handshake_diagnosis.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/time/clock.h>

#include "common/base/log.h"
#include "common/wire/certificate.h"
#include "common/wire/handshake_probe.h"
#include "common/wire/tls_settings.h"

namespace gradsum {
namespace {

constexpr absl::Duration kTimeLimit = absl::Seconds(2);
constexpr char kOtherProtocol[] = "does not speak gRPC; check the host and port";

// Each finding below continues "the server at HOST:PORT ".

std::string CertificateFault(const TlsAnswer& answer, const std::string& name,
                             const TlsSettings& tls) {
  X509* certificate = answer.certificate.get();
  switch (answer.error) {
    case X509_V_ERR_HOSTNAME_MISMATCH:
      return absl::StrCat("has a certificate for ", absl::StrJoin(NamesOf(certificate), ", "),
                          ", not for ", name,
                          "; give --tls-name one of its names, or add this one to its "
                          "subjectAltName");
    case X509_V_ERR_CERT_HAS_EXPIRED:
      return absl::StrCat("relies on a certificate that expired on ",
                          TimeText(X509_get0_notAfter(certificate)),
                          "; renew it, or set this host's clock");
    case X509_V_ERR_CERT_NOT_YET_VALID:
      return absl::StrCat("relies on a certificate that is not valid until ",
                          TimeText(X509_get0_notBefore(certificate)), "; check this host's clock");
    case X509_V_ERR_CERT_SIGNATURE_FAILURE:  // A CA that was made again under the same name.
    case X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT:
    case X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN:
    case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT:
    case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY:
    case X509_V_ERR_UNABLE_TO_VERIFY_LEAF_SIGNATURE:
      return absl::StrCat("has a certificate from an unknown CA (", IssuerOf(certificate),
                          "), which is not in ", tls.trusted.origin,
                          "; give --tls-ca that CA's certificate");
    case X509_V_ERR_INVALID_PURPOSE:
      return "has a certificate that is not for servers; its extendedKeyUsage needs serverAuth";
    default:
      return absl::StrCat("has a certificate that can't be used: ",
                          X509_verify_cert_error_string(answer.error));
  }
}

std::string Refusal(const TlsSettings& tls) {
  const X509* own = SSL_CTX_get0_certificate(tls.context.get());
  if (own == nullptr) {
    return "uses mutual TLS and needs a client certificate; give --tls-cert and --tls-key";
  }
  return absl::StrCat("refused the client certificate in ", tls.certificate.origin, " (from ",
                      IssuerOf(own), ", valid until ", TimeText(X509_get0_notAfter(own)),
                      "); it must be in date, come from a CA in the server's --tls-ca, and have "
                      "clientAuth in any extendedKeyUsage");
}

std::optional<std::string> FaultOfPlainClient(const Address& address, absl::Time deadline) {
  const PlainAnswer plain = ProbePlainText(address, deadline);
  if (plain == PlainAnswer::kHttp2) return std::nullopt;
  if (plain == PlainAnswer::kOtherProtocol) return kOtherProtocol;
  const OpenSslPtr<SSL_CTX> context(SSL_CTX_new(TLS_client_method()));
  if (!context || !ProbeTls(address, address.host, *context, deadline).certificate) {
    return std::nullopt;
  }
  return "uses TLS, and this process plain text; give --tls-ca the certificate of the server's CA";
}

std::optional<std::string> FaultOfTlsClient(const Address& address, const TlsSettings& tls,
                                            absl::Time deadline) {
  const std::string name = tls.server_name.value_or(address.host);
  const auto probe = [&] { return ProbeTls(address, name, *tls.context, deadline); };
  const TlsAnswer answer = probe();
  if (!answer.certificate) {
    const PlainAnswer plain = ProbePlainText(address, deadline);
    if (plain == PlainAnswer::kNone) return std::nullopt;
    if (plain == PlainAnswer::kOtherProtocol) return kOtherProtocol;
    return "uses plain text, and this process TLS; give that server --tls-cert and --tls-key, or "
           "drop the --tls flags here";
  }
  if (answer.error != X509_V_OK) return CertificateFault(answer, name, tls);
  // gRPC refuses a client by hanging up. So does a server that is stopping, but only once.
  const auto refused = [](const TlsAnswer& it) { return it.asked_for_certificate && it.hung_up; };
  if (refused(answer) && refused(probe())) return Refusal(tls);
  return std::nullopt;
}

}  // namespace

std::optional<std::string> FindHandshakeFault(const Address& address, const TlsSettings* tls) {
  const absl::Time deadline = absl::Now() + kTimeLimit;
  const std::optional<std::string> fault = tls != nullptr
                                               ? FaultOfTlsClient(address, *tls, deadline)
                                               : FaultOfPlainClient(address, deadline);
  if (!fault) return std::nullopt;
  // The names in a certificate are the peer's text.
  return Printable(absl::StrCat("the server at ", address.ToString(), " ", *fault));
}

}  // namespace gradsum
