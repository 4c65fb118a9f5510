#pragma once

#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "common/rpc/credential_file.h"
#include "common/rpc/credentials.h"
#include "common/rpc/token.h"

namespace gradsum {

// What a process shows and trusts: the TLS flags with their files read, or what a token yields.
struct TlsSettings {
  // Checks what gRPC would only report as a failure to bind or connect. `options` has a CA, or a
  // certificate and its key, or both.
  static absl::StatusOr<TlsSettings> Load(const Credentials::Options& options);

  bool has_certificate() const { return !certificate.text.empty(); }

  // Without --tls-ca this is `certificate`. Left empty, gRPC would trust every public CA.
  CredentialFile trusted;
  CredentialFile certificate;
  CredentialFile key;
  std::optional<std::string> server_name;
};

// A key and a self-signed certificate that depend on the token alone, and trust in that
// certificate only. So a peer that completes a handshake has the token.
absl::StatusOr<TlsSettings> DeriveTlsSettings(const Token& token);

}  // namespace gradsum
