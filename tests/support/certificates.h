#pragma once

#include <string>

#include "tests/support/scratch_dir.h"

namespace gradsum::test {

// The paths of two PEM files.
struct Identity {
  std::string cert;
  std::string key;
};

struct CertificateOptions {
  // subjectAltName and extendedKeyUsage, as openssl writes them. Empty leaves the extension out.
  std::string names = "DNS:localhost,IP:127.0.0.1,IP:::1";
  std::string usage = "serverAuth,clientAuth";
  // From now.
  int first_day = -1;
  int last_day = 30;
};

// A new CA. Its files, and those that it issues, last as long as it does.
class CertificateAuthority {
 public:
  // Self-signed, or an intermediate CA under `parent`.
  explicit CertificateAuthority(const std::string& name = "test CA",
                                const CertificateAuthority* parent = nullptr);

  // The file for --tls-ca.
  const std::string& cert() const { return own_.cert; }

  // A new key, and a certificate for it with the common name `name`. The default suits any process
  // on loopback.
  Identity Issue(const std::string& name, const CertificateOptions& options = {}) const;

 private:
  ScratchDir folder_;
  Identity own_;
};

}  // namespace gradsum::test
