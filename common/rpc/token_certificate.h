#pragma once

#include <absl/status/statusor.h>

#include "common/rpc/tls_settings.h"
#include "common/rpc/token.h"

namespace gradsum {

// A key and a self-signed certificate that depend on the token alone, and trust in that
// certificate only. So a peer that completes a handshake has the token.
absl::StatusOr<TlsSettings> DeriveTlsSettings(const Token& token);

}  // namespace gradsum
