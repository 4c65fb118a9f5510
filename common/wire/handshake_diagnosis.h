#pragma once

#include <optional>
#include <string>

#include "common/wire/address.h"

namespace gradsum {

struct TlsSettings;

// Credentials::DiagnoseHandshake for a client with these settings, or null for plain text. Takes at
// most 2 s. Every finding rests on something that the server sent, never on silence or a hang-up
// alone, which is all that a frozen, starting or stopping server gives.
std::optional<std::string> FindHandshakeFault(const Address& address, const TlsSettings* tls);

}  // namespace gradsum
