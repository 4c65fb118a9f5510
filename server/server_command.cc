#include "server/server_command.h"

#include <fstream>
#include <functional>
#include <memory>
#include <sstream>

#include <CLI/CLI.hpp>

#include "common/base/host_name.h"
#include "common/base/log.h"
#include "common/base/process_setup.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"
#include "common/config/home.h"
#include "common/config/job_file.h"
#include "common/flags/root_flag.h"
#include "common/flags/security_flags.h"
#include "common/layout/layout.h"
#include "common/protocol/agreement.h"
#include "common/tensor/compute_threads.h"
#include "server/run_folder/allowed_changes.h"
#include "server/runtime/shard_member.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

struct ServerFlags {
  JobFlags job;
  std::optional<int64_t> min_workers;
  std::optional<std::string> listen;
  std::optional<std::string> health_listen;
  std::optional<int64_t> linger;
  std::optional<std::string> join;
  std::optional<std::string> advertise;
  std::optional<int64_t> connect_timeout;
  Credentials::Options security;
};

using SetReady = std::function<void(bool)>;

// RunIdentity::own_source for the job file's folder. A file that has been edited since the start
// may be newer than what a worker has loaded.
std::optional<std::string> OwnSource(const fs::path& folder, fs::file_time_type started,
                                     const std::string& name) {
  const fs::path relative = fs::path(name).lexically_normal();
  const fs::path path = folder / relative;
  std::error_code absent;
  if (relative.extension() != ".py" || relative.is_absolute() || *relative.begin() == ".." ||
      !is_regular_file(path, absent) || last_write_time(path, absent) > started) {
    return std::nullopt;
  }
  std::ostringstream text;
  if (!(text << std::ifstream(path, std::ios::binary).rdbuf())) return std::nullopt;
  return SourceChecksum(text.str());
}

absl::Status Coordinate(const ServerFlags& flags, const SetReady& set_ready) {
  GRADSUM_ASSIGN_OR_RETURN(ServerOptions options, flags.job.ToOptions(flags.security));
  GRADSUM_ASSIGN_OR_RETURN(options.listen,
                           ParseAddressFlag("--listen", flags.listen.value_or("127.0.0.1:7100")));
  options.coordinator.min_workers = static_cast<int>(flags.min_workers.value_or(1));
  options.linger = absl::Seconds(flags.linger.value_or(0));
  GRADSUM_ASSIGN_OR_RETURN(const auto server, JobServer::Start(options));
  set_ready(true);
  LogInfo(absl::StrCat("listening on ", server->address().ToString()));
  return server->RunToEnd();
}

absl::Status Join(const std::string& coordinator, const ServerFlags& flags,
                  const SetReady& set_ready) {
  if (flags.job.job) {
    return BadInput("\"", *flags.job.job, "\": with --join, the job comes from the server joined");
  }
  JoinOptions options{.connect_timeout = ConnectTimeout(flags.connect_timeout),
                      .set_ready = set_ready};
  GRADSUM_ASSIGN_OR_RETURN(options.coordinator, ParsePeerFlag("--join", coordinator));
  GRADSUM_ASSIGN_OR_RETURN(options.credentials, Credentials::Load(flags.security));
  if (flags.listen) {
    GRADSUM_ASSIGN_OR_RETURN(options.listen, ParseAddressFlag("--listen", *flags.listen));
  }
  if (flags.advertise) {
    GRADSUM_ASSIGN_OR_RETURN(options.advertise, ParseAddressFlag("--advertise", *flags.advertise));
  }
  return RunJoinedShard(options);
}

absl::Status Run(const ServerFlags& flags) {
  CatchStopSignals();
  // Chunks are summed and updated side by side, each on one thread.
  UseComputeThreads(1);
  ScheduleForThroughput();
  // Probes are served first, since checking a checkpoint or waiting for the coordinator takes long.
  std::unique_ptr<Listener> probes;
  if (flags.health_listen) {
    GRADSUM_ASSIGN_OR_RETURN(const Address address,
                             ParseAddressFlag("--health-listen", *flags.health_listen));
    GRADSUM_ASSIGN_OR_RETURN(probes, Listener::StartForProbes(address));
    LogInfo(absl::StrCat("health checks are at ", probes->address().ToString()));
  }
  const SetReady set_ready = [&](bool ready) {
    if (probes) probes->SetReady(ready);
  };
  return flags.join ? Join(*flags.join, flags, set_ready) : Coordinate(flags, set_ready);
}

}  // namespace

void AddJobArguments(CLI::App& app, std::optional<std::string>& job,
                     std::vector<std::string>& overrides) {
  app.add_option("JOB", job, "The job file")->type_name("");
  app.add_option("OVERRIDES", overrides, "Changes to it, such as optimizer.lr=3e-4")
      ->type_name("KEY=VALUE");
}

void JobFlags::AddTo(CLI::App& app) {
  AddJobArguments(app, job, overrides);
  app.add_option("--out", out, "The folder for the results (required)")->type_name("DIR");
  app.add_option("--allow-change", allowed_changes,
                 "Resume although this has changed: a key of the job, task, data or eval")
      ->type_name("KEY")
      ->delimiter(',')
      ->allow_extra_args(false);
  app.add_option("--root", root, "Where the job's relative paths start. Default: at the job file")
      ->type_name("DIR");
  app.add_flag("--no-lock", no_lock, "Use an --out on a file system that can't lock it");
  app.add_option("--trace", trace, "Write a timeline that Perfetto opens")->type_name("FILE");
  app.add_option("--metrics-listen", metrics_listen, "Serve /metrics for Prometheus here")
      ->type_name("HOST:PORT");
  AddCount(app, "--shards", shards, kMaxMembers, "How many shards hold the weights. Default: 1");
  AddCount(app, "--chunk-size", chunk_size, Layout::kMaxChunkSize,
           "The most floats in one message to or from a shard");
  AddCount(app, "--peer-timeout", peer_timeout, absl::ToInt64Seconds(kLongestPeerTimeout),
           "Give up on a frozen or cut-off process within this time. Default: 15")
      ->type_name("SECONDS");
}

absl::StatusOr<ServerOptions> JobFlags::ToOptions(const Credentials::Options& security) const {
  if (!job) return BadInput("a job file is required; see --help");
  if (!out || out->empty()) return BadInput("--out DIR is required; see --help");
  ServerOptions options{
      .out = ExpandHome(*out), .locks_out = !no_lock, .listen = {.host = "127.0.0.1"}};
  GRADSUM_ASSIGN_OR_RETURN(options.job, LoadJob(*job, overrides));
  GRADSUM_ASSIGN_OR_RETURN(*options.job.mutable_folder(), RootFolder(root, options.job.folder()));
  GRADSUM_ASSIGN_OR_RETURN(options.network.credentials, Credentials::Load(security));
  for (const std::string& key : allowed_changes) GRADSUM_RETURN_IF_ERROR(CheckChangeKey(key));
  options.coordinator.identity = {
      .allowed_changes = {allowed_changes.begin(), allowed_changes.end()},
      .own_source =
          std::bind_front(OwnSource, options.job.folder(), fs::file_time_type::clock::now()),
      .own_host = HostName()};
  if (trace) options.trace = ExpandHome(*trace);
  if (metrics_listen) {
    GRADSUM_ASSIGN_OR_RETURN(options.metrics_listen,
                             ParseAddressFlag("--metrics-listen", *metrics_listen));
  }
  if (peer_timeout) options.network.peer_timeout = absl::Seconds(*peer_timeout);
  options.coordinator.shards = static_cast<int>(shards.value_or(1));
  // Each message costs processor time, which is what limits a step on this wire.
  if (options.job.wire() == v1::WIRE_INT8) options.coordinator.max_chunk_size *= 2;
  options.coordinator.max_chunk_size = chunk_size.value_or(options.coordinator.max_chunk_size);
  return options;
}

Action DefineServerCommand(CLI::App& app) {
  app.description(
      "With JOB: coordinates the job and holds its first shard. With --join: holds one more.");
  auto flags = std::make_shared<ServerFlags>();
  flags->job.AddTo(app);
  AddCount(app, "--min-workers", flags->min_workers, kMaxMembers,
           "Start once this many workers are ready. Default: 1");
  app.add_option("--listen", flags->listen,
                 "Where to listen. Default: 127.0.0.1:7100, or with --join a free port")
      ->type_name("HOST:PORT");
  app.add_option("--health-listen", flags->health_listen,
                 "Also answer gRPC health checks here, without TLS")
      ->type_name("HOST:PORT");
  AddCount(app, "--linger", flags->linger, 86'400,
           "Once the job has finished, answer late workers and watchers for this long. Default: 0",
           /*least=*/0)
      ->type_name("SECONDS");
  CLI::Option* join = app.add_option("--join", flags->join, "The server of the job to join")
                          ->type_name("HOST:PORT");
  for (const char* other :
       {"--out", "--trace", "--shards", "--chunk-size", "--min-workers", "--peer-timeout",
        "--metrics-listen", "--linger", "--allow-change", "--no-lock"}) {
    join->excludes(app.get_option(other));
  }
  app.add_option("--advertise", flags->advertise, "Where workers find this shard")
      ->type_name("HOST:PORT")
      ->needs(join);
  AddConnectTimeout(app, flags->connect_timeout)->needs(join);
  AddSecurityFlags(app, flags->security, /*listens=*/true);
  return [flags] { return Run(*flags); };
}

}  // namespace gradsum
