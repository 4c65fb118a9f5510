#include "common/rpc/token_certificate.h"

#include <openssl/evp.h>
#include <openssl/pem.h>

#include <array>
#include <string_view>

#include "common/base/status.h"
#include "common/rpc/openssl.h"

namespace gradsum {
namespace {

constexpr char kName[] = "gradsum";
constexpr std::string_view kSalt = "gradsum token to Ed25519 key";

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
