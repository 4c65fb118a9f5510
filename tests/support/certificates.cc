#include "tests/support/certificates.h"

#include <openssl/ec.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <atomic>
#include <stdexcept>
#include <utility>
#include <vector>

#include "common/rpc/openssl.h"

namespace gradsum::test {
namespace {

using Extensions = std::vector<std::pair<int, std::string>>;

void Require(bool done, const std::string& what) {
  if (!done) throw std::runtime_error("OpenSSL could not " + what);
}

OpenSslPtr<BIO> Open(const std::string& path, const char* mode) {
  OpenSslPtr<BIO> file(BIO_new_file(path.c_str(), mode));
  Require(file != nullptr, "open " + path);
  return file;
}

void Extend(X509* certificate, X509* issuer, const Extensions& extensions) {
  X509V3_CTX context = {};
  X509V3_set_ctx(&context, issuer, certificate, nullptr, nullptr, 0);
  for (const auto& [id, value] : extensions) {
    if (value.empty()) continue;
    X509_EXTENSION* extension = X509V3_EXT_conf_nid(nullptr, &context, id, value.c_str());
    Require(extension != nullptr, "read the extension " + value);
    X509_add_ext(certificate, extension, -1);
    X509_EXTENSION_free(extension);
  }
}

// Self-signed if there is no `issuer`.
Identity Make(const ScratchDir& folder, const std::string& name, const CertificateOptions& options,
              const Extensions& extensions, const Identity* issuer) {
  static std::atomic<int> last_serial = 0;
  const int serial = ++last_serial;
  const std::string stem = folder.path() / (name + "-" + std::to_string(serial));
  Identity made = {stem + ".pem", stem + ".key"};

  const OpenSslPtr<EVP_PKEY> key(EVP_EC_gen("P-256"));
  Require(PEM_write_bio_PrivateKey(Open(made.key, "w").get(), key.get(), nullptr, nullptr, 0,
                                   nullptr, nullptr) == 1,
          "write a key");
  const OpenSslPtr<X509> owned(X509_new());
  X509* certificate = owned.get();
  X509_set_version(certificate, X509_VERSION_3);
  ASN1_INTEGER_set(X509_get_serialNumber(certificate), serial);
  X509_time_adj_ex(X509_getm_notBefore(certificate), options.first_day, 0, nullptr);
  X509_time_adj_ex(X509_getm_notAfter(certificate), options.last_day, 0, nullptr);
  X509_set_pubkey(certificate, key.get());
  X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_UTF8,
                             reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0);

  OpenSslPtr<X509> issuer_certificate;
  if (issuer != nullptr) {
    issuer_certificate.reset(
        PEM_read_bio_X509(Open(issuer->cert, "r").get(), nullptr, nullptr, nullptr));
  }
  X509* signer = issuer != nullptr ? issuer_certificate.get() : certificate;
  const OpenSslPtr<EVP_PKEY> signing_key(PEM_read_bio_PrivateKey(
      Open(issuer != nullptr ? issuer->key : made.key, "r").get(), nullptr, nullptr, nullptr));
  X509_set_issuer_name(certificate, X509_get_subject_name(signer));
  Extend(certificate, signer, extensions);
  Require(X509_sign(certificate, signing_key.get(), EVP_sha256()) > 0, "sign a certificate");
  Require(PEM_write_bio_X509(Open(made.cert, "w").get(), certificate) == 1, "write a certificate");
  return made;
}

}  // namespace

CertificateAuthority::CertificateAuthority(const std::string& name,
                                           const CertificateAuthority* parent)
    : own_(Make(folder_, name, {},
                {{NID_basic_constraints, "critical,CA:TRUE"}, {NID_key_usage, "keyCertSign"}},
                parent != nullptr ? &parent->own_ : nullptr)) {}

Identity CertificateAuthority::Issue(const std::string& name,
                                     const CertificateOptions& options) const {
  return Make(folder_, name, options,
              {{NID_subject_alt_name, options.names}, {NID_ext_key_usage, options.usage}}, &own_);
}

}  // namespace gradsum::test
