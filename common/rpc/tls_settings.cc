#include "common/rpc/tls_settings.h"

#include <openssl/err.h>
#include <openssl/pem.h>

#include <utility>
#include <vector>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>

#include "common/base/status.h"
#include "common/rpc/openssl.h"

namespace gradsum {
namespace {

using Certificates = std::vector<OpenSslPtr<X509>>;

OpenSslPtr<BIO> Reader(const CredentialFile& file) {
  return OpenSslPtr<BIO>(BIO_new_mem_buf(file.text.data(), static_cast<int>(file.text.size())));
}

// OpenSSL's default would ask for a passphrase on the terminal.
int NoPassphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

absl::StatusOr<Certificates> ParseCertificates(const CredentialFile& file) {
  const OpenSslPtr<BIO> reader = Reader(file);
  Certificates certificates;
  while (X509* next = PEM_read_bio_X509_AUX(reader.get(), nullptr, NoPassphrase, nullptr)) {
    certificates.emplace_back(next);
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    return BadInput(file.origin, ": certificate ", certificates.size() + 1, " is damaged (",
                    OpenSslReason(), ")");
  }
  if (!certificates.empty()) return certificates;
  return BadInput(file.origin, " holds no PEM certificate; ",
                  absl::StrContains(file.text, "PRIVATE KEY-----")
                      ? "it holds a private key, which goes with --tls-key"
                      : "convert a DER file with `openssl x509 -inform der`");
}

absl::StatusOr<OpenSslPtr<EVP_PKEY>> ParseKey(const CredentialFile& file) {
  OpenSslPtr<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(Reader(file).get(), nullptr, NoPassphrase, nullptr));
  if (key) return key;
  if (absl::StrContains(file.text, "ENCRYPTED")) {
    return BadInput(file.origin, " needs a passphrase; save it without one with `openssl pkey`");
  }
  return BadInput(file.origin, " holds no PEM private key");
}

absl::Status CheckIdentity(const TlsSettings& tls) {
  GRADSUM_ASSIGN_OR_RETURN(const Certificates chain, ParseCertificates(tls.certificate));
  GRADSUM_ASSIGN_OR_RETURN(const OpenSslPtr<EVP_PKEY> key, ParseKey(tls.key));
  X509* own = chain[0].get();
  if (X509_check_private_key(own, key.get()) != 1) {
    return BadInput(tls.key.origin, " is not the key of ",
                    chain.size() > 1 ? "the first certificate in " : "", tls.certificate.origin);
  }
  if (X509_cmp_current_time(X509_get0_notAfter(own)) < 0) {
    return BadInput(tls.certificate.origin, " has expired; renew it");
  }
  // This finds a key that is too short, or a signature that is too weak.
  const OpenSslPtr<SSL_CTX> context(SSL_CTX_new(TLS_method()));
  bool usable = context && SSL_CTX_use_certificate(context.get(), own) == 1;
  for (size_t i = 1; usable && i < chain.size(); ++i) {
    usable = SSL_CTX_add1_chain_cert(context.get(), chain[i].get()) == 1;
  }
  if (!usable) return BadInput(tls.certificate.origin, " can't be used: ", OpenSslReason());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TlsSettings> TlsSettings::Load(const Credentials::Options& options) {
  // gRPC would take errors left on this thread for its own.
  const absl::Cleanup clear_errors = ERR_clear_error;
  TlsSettings tls{.server_name = options.tls_name};
  if (options.tls_cert && options.tls_key) {
    GRADSUM_ASSIGN_OR_RETURN(tls.certificate, ReadCredentialFile("--tls-cert", *options.tls_cert));
    GRADSUM_ASSIGN_OR_RETURN(tls.key, ReadCredentialFile("--tls-key", *options.tls_key));
    GRADSUM_RETURN_IF_ERROR(CheckIdentity(tls));
  }
  tls.trusted = tls.certificate;
  if (options.tls_ca) {
    GRADSUM_ASSIGN_OR_RETURN(tls.trusted, ReadCredentialFile("--tls-ca", *options.tls_ca));
  }
  GRADSUM_RETURN_IF_ERROR(ParseCertificates(tls.trusted).status());
  return tls;
}

}  // namespace gradsum
