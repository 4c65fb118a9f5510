#pragma once

#include <cstdint>
#include <string>

#include <absl/time/time.h>

#include "common/wire/address.h"
#include "common/wire/openssl.h"

// Each probe opens a connection as a gRPC client would, and reports how far it got. gRPC itself
// tells a client little more than "Socket closed". No probe makes a call or sends the token.

namespace gradsum {

enum class PlainAnswer : uint8_t { kNone, kHttp2, kOtherProtocol };

PlainAnswer ProbePlainText(const Address& address, absl::Time deadline);

struct TlsAnswer {
  // The server's own certificate, or the one in its chain that has `error`. Null if none came.
  OpenSslPtr<X509> certificate;
  // An X509_V_ code.
  int error = X509_V_OK;
  bool asked_for_certificate = false;
  // The server ended the connection before it had sent any HTTP/2.
  bool hung_up = false;
};

// Expects the server to be `name`, and trusts and presents what `context` holds.
TlsAnswer ProbeTls(const Address& address, const std::string& name, SSL_CTX& context,
                   absl::Time deadline);

}  // namespace gradsum
