#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/flags/command.h"
#include "server/runtime/job_server.h"

namespace gradsum {

// JOB [KEY=VALUE...]
void AddJobArguments(CLI::App& app, std::optional<std::string>& job,
                     std::vector<std::string>& overrides);

// The arguments that `server` and `gradsum train` have in common.
struct JobFlags {
  std::optional<std::string> job;
  std::vector<std::string> overrides;
  std::optional<std::string> out;
  std::optional<std::string> root;
  std::vector<std::string> allowed_changes;
  bool no_lock = false;
  std::optional<std::string> trace;
  std::optional<std::string> metrics_listen;
  std::optional<int64_t> shards;
  std::optional<int64_t> chunk_size;
  std::optional<int64_t> peer_timeout;

  void AddTo(CLI::App& app);

  // Reads the job file. The server listens on a free loopback port.
  absl::StatusOr<ServerOptions> ToOptions(const Credentials::Options& security) const;
};

// Makes `app` the server command.
Action DefineServerCommand(CLI::App& app);

}  // namespace gradsum
