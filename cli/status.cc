#include "cli/status.h"

#include <iostream>
#include <memory>

#include <CLI/CLI.hpp>

#include "cli/status_report.h"
#include "common/base/status.h"
#include "common/flags/security_flags.h"
#include "common/rpc/control_stream.h"

namespace gradsum {
namespace {

constexpr int64_t kDefaultTimeoutSeconds = 5;

struct StatusFlags {
  std::optional<std::string> server;
  bool json = false;
  std::optional<int64_t> connect_timeout;
  Credentials::Options security;
};

absl::Status PrintStatus(const StatusFlags& flags) {
  if (!flags.server) return BadInput("--server HOST:PORT is required; see --help");
  GRADSUM_ASSIGN_OR_RETURN(const Address server, ParsePeerFlag("--server", *flags.server));
  GRADSUM_ASSIGN_OR_RETURN(const Credentials credentials, Credentials::Load(flags.security));
  const absl::Duration timeout =
      absl::Seconds(flags.connect_timeout.value_or(kDefaultTimeoutSeconds));
  GRADSUM_ASSIGN_OR_RETURN(const CoordinatorContact contact,
                           DialCoordinator(server, credentials, timeout));
  GRADSUM_ASSIGN_OR_RETURN(const v1::JobStatus job, AskForStatus(contact));
  std::cout << (flags.json ? StatusAsJson(job) : StatusAsText(job));
  return absl::OkStatus();
}

}  // namespace

Action DefineStatusCommand(CLI::App& app) {
  app.description("Shows how far a running job is, and what each of its devices does.");
  auto flags = std::make_shared<StatusFlags>();
  app.add_option("--server", flags->server, "The job's server (required)")->type_name("HOST:PORT");
  app.add_flag("--json", flags->json, "Print one JSON object");
  AddConnectTimeout(app, flags->connect_timeout)
      ->description(
          absl::StrCat("How long to wait for the server. Default: ", kDefaultTimeoutSeconds));
  AddSecurityFlags(app, flags->security, /*listens=*/false);
  return [flags] { return PrintStatus(*flags); };
}

}  // namespace gradsum
