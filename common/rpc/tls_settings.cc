#include "common/rpc/tls_settings.h"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/pem.h>

#include <array>
#include <string_view>
#include <vector>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>

#include "common/base/status.h"
#include "common/rpc/openssl.h"

namespace gradsum {
namespace {

using Certificates = std::vector<OpenSslPtr<X509>>;

// For the certificate that is derived from a token.
constexpr char kName[] = "gradsum";
constexpr std::string_view kSalt = "gradsum token to Ed25519 key";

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

// Anyone who connects sees the public key, and can try tokens against it. Hence scrypt, with 16 MiB
// for each guess, and not a plain hash.
OpenSslPtr<EVP_PKEY> DeriveKey(const std::string& secret) {
  std::array<unsigned char, 32> seed = {};
  if (EVP_PBE_scrypt(secret.data(), secret.size(),
                     reinterpret_cast<const unsigned char*>(kSalt.data()), kSalt.size(),
                     /*N=*/1 << 14, /*r=*/8, /*p=*/1, /*maxmem=*/0, seed.data(),
                     seed.size()) != 1) {
    return nullptr;
  }
  return OpenSslPtr<EVP_PKEY>(
      EVP_PKEY_new_raw_private_key(EVP_PKEY_ED25519, nullptr, seed.data(), seed.size()));
}

// Ed25519 signs with no random number, so every process makes the same bytes. The dates let hosts'
// clocks be anything.
bool SelfSign(X509* certificate, EVP_PKEY* key) {
  X509_NAME* name = X509_get_subject_name(certificate);
  return X509_set_version(certificate, 2) == 1 &&
         ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) == 1 &&
         ASN1_TIME_set_string(X509_getm_notBefore(certificate), "700101000000Z") == 1 &&
         ASN1_TIME_set_string(X509_getm_notAfter(certificate), "99991231235959Z") == 1 &&
         X509_NAME_add_entry_by_NID(name, NID_commonName, MBSTRING_ASC,
                                    reinterpret_cast<const unsigned char*>(kName), -1, -1,
                                    0) == 1 &&
         X509_set_issuer_name(certificate, name) == 1 && X509_set_pubkey(certificate, key) == 1 &&
         X509_sign(certificate, key, nullptr) > 0;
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

absl::StatusOr<TlsSettings> DeriveTlsSettings(const Token& token) {
  const OpenSslPtr<EVP_PKEY> key = DeriveKey(token.text());
  const OpenSslPtr<X509> certificate(X509_new());
  const OpenSslPtr<BIO> key_text(BIO_new(BIO_s_mem()));
  const OpenSslPtr<BIO> certificate_text(BIO_new(BIO_s_mem()));
  if (!key || !SelfSign(certificate.get(), key.get()) ||
      PEM_write_bio_PrivateKey(key_text.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr) !=
          1 ||
      PEM_write_bio_X509(certificate_text.get(), certificate.get()) != 1) {
    return BadInput("OpenSSL can't make a certificate from the token (", OpenSslReason(),
                    "); give --tls-cert and --tls-key");
  }
  const CredentialFile own = {.text = Drain(certificate_text.get())};
  return TlsSettings{.trusted = own,
                     .certificate = own,
                     .key = {.text = Drain(key_text.get())},
                     .server_name = kName};
}

}  // namespace gradsum
