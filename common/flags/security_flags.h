#pragma once

#include "common/rpc/credentials.h"

namespace CLI {
class App;
}

namespace gradsum {

// --token-file and the TLS flags. A command that `listens` gets --mutual-tls and --insecure too.
void AddSecurityFlags(CLI::App& app, Credentials::Options& options, bool listens);

}  // namespace gradsum
