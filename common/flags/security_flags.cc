#include "common/flags/security_flags.h"

#include <optional>
#include <string>

#include <CLI/CLI.hpp>

namespace gradsum {

void AddSecurityFlags(CLI::App& app, Credentials::Options& options, bool listens) {
  constexpr char kGroup[] = "Security";
  // Bound directly, an empty value (an unset shell variable) would count as no flag at all.
  const auto add = [&](const char* flag, std::optional<std::string>& value, const char* help) {
    const auto read = [&value](const std::string& text) { value = text; };
    return app.add_option_function<std::string>(flag, read, help)->type_name("FILE")->group(kGroup);
  };
  add("--token-file", options.token_file, "The job's shared secret. Default: $GRADSUM_TOKEN");
  add("--tls-ca", options.tls_ca, "Use TLS, and trust the CA certificates in this PEM file");
  add("--tls-cert", options.tls_cert, "Use TLS, and show peers the certificate in this PEM file");
  add("--tls-key", options.tls_key, "The private key of --tls-cert");
  add("--tls-name", options.tls_name,
      "The name that servers' certificates must have. Default: the host that is dialled")
      ->type_name("NAME");
  if (!listens) return;
  app.add_flag("--mutual-tls", options.mutual_tls,
               "Accept only clients with a certificate from --tls-ca")
      ->group(kGroup);
  app.add_flag("--insecure", options.insecure, "With no token: let anyone in, and don't encrypt")
      ->group(kGroup);
}

}  // namespace gradsum
