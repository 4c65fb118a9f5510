#include <algorithm>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <CLI/CLI.hpp>
#include <absl/strings/str_join.h>
#include <absl/time/clock.h>
#include <c10/core/Device.h>

#include "cli/commands.h"
#include "common/base/child_process.h"
#include "common/base/launch.h"
#include "common/base/periodic.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"
#include "common/base/text.h"
#include "common/protocol/shares.h"
#include "common/tensor/compute_threads.h"
#include "server/server_command.h"
#include "worker/devices/gpu_memory.h"
#include "worker/devices/gpu_runtime.h"
#include "worker/task/python_support.h"
#include "worker/worker.h"
#include "worker/worker_command.h"

namespace gradsum {
namespace {

struct TrainFlags {
  JobFlags job;
  DeviceFlags devices;
  std::optional<int64_t> workers;
  Credentials::Options security;
};

using Children = std::vector<std::unique_ptr<ChildProcess>>;

constexpr absl::Duration kTimeToExit = absl::Seconds(20);

std::vector<std::string> ChildCommand(const TrainFlags& flags, const TaskRegistry& tasks,
                                      const std::string& subcommand) {
  std::vector<std::string> command = SelfCommand(tasks, subcommand);
  if (flags.security.token_file) command.push_back("--token-file=" + *flags.security.token_file);
  return command;
}

// Each worker has all of the CPU devices asked for, or its part of the GPUs.
std::vector<std::string> WorkerCommand(const TrainFlags& flags, const TaskRegistry& tasks,
                                       const Devices& devices, int worker, int workers,
                                       const Address& server) {
  const auto count = static_cast<int>(devices.size());
  const bool cpus = devices[0] == kCpu;
  std::vector<std::string> command = ChildCommand(flags, tasks, "worker");
  command.push_back("--server=" + server.ToString());
  command.push_back(
      absl::StrCat("--threads=", flags.devices.ThreadsEach(cpus ? workers * count : count)));
  command.push_back(absl::StrCat("--loaders=", flags.devices.loaders.value_or(0)));
  if (cpus) {
    command.push_back(absl::StrCat("--cpus=", count));
  } else {
    v1::Range all;
    all.set_end(count);
    const v1::Range own = ShareOf(all, workers, worker);
    command.push_back(
        "--gpus=" + absl::StrJoin(devices.begin() + own.begin(), devices.begin() + own.end(), ","));
  }
  if (flags.devices.bucket_size) {
    command.push_back(absl::StrCat("--bucket-size=", *flags.devices.bucket_size));
  }
  if (flags.devices.connections) {
    command.push_back(absl::StrCat("--connections=", *flags.devices.connections));
  }
  if (flags.devices.max_samples) {
    command.push_back(absl::StrCat("--max-samples=", *flags.devices.max_samples));
  }
  if (flags.devices.no_shared_memory) command.emplace_back(DeviceFlags::kNoSharedMemoryFlag);
  return command;
}

// Ends the job when it can only wait for a process that is gone. Nobody else is going to join it.
void Supervise(JobServer& server, Children& shards, Children& workers) {
  if (StopSignal() != 0) return;
  const bool has_begun = server.TrainingHasBegun();
  for (const auto& shard : shards) {
    const auto ending = shard->WaitUntil(absl::InfinitePast());
    if (ending && !ending->ok() && !has_begun) server.Abort(WithContext(*ending, "lost a shard"));
  }
  size_t gone = 0;
  absl::Status cause = absl::CancelledError("they were asked to leave");
  for (const auto& worker : workers) {
    const auto ending = worker->WaitUntil(absl::InfinitePast());
    if (ending) ++gone;
    if (ending && !ending->ok()) cause = *ending;
  }
  if (gone > 0 && (gone == workers.size() || !has_begun)) {
    server.Abort(WithContext(cause, "too few workers are left"));
  }
}

absl::Status RunOwnWorker(const TrainFlags& flags, const Devices& devices, JobServer& server,
                          const TaskRegistry& tasks,
                          const std::function<absl::Status(const absl::Status&)>& end_job) {
  WorkerOptions options{.server = server.address(),
                        .leaves_on_signal = false,
                        .link_to_own_shard = [&] { return server.LinkToOwnShard(); },
                        .link_to_own_rows = [&] { return server.LinkToOwnRows(); }};
  auto pool = flags.devices.StartDevices(devices, SelfCommand(tasks, "worker"), options);
  if (!pool.ok()) return end_job(pool.status());
  return RunWorker(
      options, {server.OpenLocalWorkStream(), server.network()}, *std::move(pool), tasks,
      {.conclude = [&](const WorkerEnding& ending) {
        // Restarting this worker would end the server too, since both are in one process.
        const absl::Status& status = ending.termination.status;
        return end_job(ending.termination.rejoin ? absl::CancelledError(status.message()) : status);
      }});
}

// Runs the server in this process, and the worker too unless --workers asks for processes.
absl::Status Train(const TrainFlags& flags, const TaskRegistry& tasks) {
  GRADSUM_ASSIGN_OR_RETURN(ServerOptions options, flags.job.ToOptions(flags.security));
  GRADSUM_RETURN_IF_ERROR(EnsurePythonFor(options.job.task(), tasks, ""));
  CatchStopSignals();
  // Taken before CUDA opens its files.
  const Launch launch = Launch::OfThisProcess();
  GRADSUM_ASSIGN_OR_RETURN(const Devices chosen,
                           ChooseDevices(flags.devices.gpus, flags.devices.cpus, CountVisibleGpus));
  GRADSUM_ASSIGN_OR_RETURN(const UsableDevices usable, LeaveOutFullGpus(chosen, QueryGpuUsage));
  const Devices& devices = usable.devices;
  int64_t worker_processes = flags.workers.value_or(0);
  if (devices[0] != kCpu) {
    if (worker_processes > std::ssize(chosen)) {
      return BadInput("--workers ", worker_processes, " can't share ",
                      Counted(std::ssize(chosen), "GPU"), ": each needs at least one");
    }
    worker_processes = std::min(worker_processes, std::ssize(devices));
  }
  options.coordinator.min_workers = std::max(static_cast<int>(worker_processes), 1);
  options.coordinator.others_may_join = false;
  options.coordinator.prefers_devices = devices[0] != kCpu;
  UseComputeThreads(1);
  GRADSUM_ASSIGN_OR_RETURN(const auto server, JobServer::Start(options));

  Children shards(options.coordinator.shards - 1);
  std::vector<std::string> join = ChildCommand(flags, tasks, "server");
  join.push_back("--join=" + server->address().ToString());
  for (auto& shard : shards) {
    GRADSUM_ASSIGN_OR_RETURN(shard, ChildProcess::Start(join));
  }
  Children workers(worker_processes);
  for (int i = 0; i < worker_processes; ++i) {
    GRADSUM_ASSIGN_OR_RETURN(
        workers[i],
        ChildProcess::Start(WorkerCommand(flags, tasks, devices, i,
                                          static_cast<int>(worker_processes), server->address())));
  }

  // These workers can't rejoin, so a job that has to restart does so as a new run of this command.
  const auto conclude = [&](const absl::Status& status) {
    const bool orderly = status.ok() || server->must_restart();
    const absl::Time deadline = absl::Now() + (orderly ? kTimeToExit : absl::ZeroDuration());
    for (const Children* children : {&workers, &shards}) {
      for (const auto& child : *children) child->WaitUntil(deadline);
    }
    return server->must_restart() && StopSignal() == 0 ? launch.Exec() : status;
  };
  std::optional<Periodic> supervisor(std::in_place, [&] { Supervise(*server, shards, workers); });
  std::future<absl::Status> serving =
      std::async(std::launch::async, [&] { return server->RunToEnd(); });
  const auto await_end = [&] {
    const absl::Status status = serving.get();
    supervisor.reset();
    return conclude(status);
  };
  if (worker_processes > 0) return await_end();
  return RunOwnWorker(flags, devices, *server, tasks, [&](const absl::Status& reason) {
    server->Abort(reason);
    return await_end();
  });
}

}  // namespace

Action DefineTrainCommand(CLI::App& app, const TaskRegistry& tasks) {
  app.description("Runs a whole job on this machine.");
  auto flags = std::make_shared<TrainFlags>();
  flags->job.AddTo(app);
  flags->devices.AddTo(app);
  AddCount(app, "--workers", flags->workers, 1024,
           "Worker processes. Each has --cpus, or a part of --gpus. Default: one, in this process");
  app.add_option("--token-file", flags->security.token_file,
                 "A secret with which other users of this machine can join the job")
      ->type_name("FILE");
  return [flags, tasks = WithBuiltInTasks(tasks)] { return Train(*flags, tasks); };
}

}  // namespace gradsum
