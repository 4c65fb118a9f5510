#include "worker/worker_command.h"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <utility>

#include <CLI/CLI.hpp>

#include "common/base/launch.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"
#include "common/base/usable_cpus.h"
#include "common/flags/root_flag.h"
#include "common/flags/security_flags.h"
#include "common/rpc/channel.h"
#include "worker/classify/classify.h"
#include "worker/devices/gpu_memory.h"
#include "worker/devices/gpu_runtime.h"
#include "worker/task/python_support.h"
#include "worker/worker.h"

namespace gradsum {
namespace {

// Hidden flags by which a worker tells its restarted self where the job was.
constexpr char kRejoiningFlag[] = "--has-trained";
constexpr char kRunFlag[] = "--run-id";
constexpr char kFinishingFlag[] = "--job-was-finishing";
// Given once for each start in a row that failed before a step committed.
constexpr char kFailedStartFlag[] = "--failed-start";

struct WorkerFlags {
  std::optional<std::string> server;
  DeviceFlags devices;
  std::optional<std::string> root;
  std::optional<int64_t> connect_timeout;
  Credentials::Options security;
  bool exit_3_on_leave = false;
  bool device_process = false;
  bool rejoining = false;
  bool finishing = false;
  uint64_t run_id = 0;
};

// A worker that can't reattach rejoins as a new program in the same process. Nothing else is sure
// to leave no trace of an aborted collective, or of Python state that was rolled back.
absl::Status Conclude(const WorkerEnding& ending, const WorkerFlags& flags, Launch launch) {
  const Termination& termination = ending.termination;
  if (StopSignal() != 0 && (termination.rejoin || termination.status.ok())) {
    if (flags.exit_3_on_leave) return absl::CancelledError("left the job");
    LogStatus("left the job");
    return absl::OkStatus();
  }
  if (termination.status.ok()) LogStatus("the job has finished");
  if (!termination.rejoin) return termination.status;
  if (!ending.failed_before_commit) {
    std::erase(launch.words, kFailedStartFlag);
  } else if (std::ranges::count(launch.words, kFailedStartFlag) + 1 == kMostFailedStarts) {
    return WithContext(termination.status, "gave up after joining ", kMostFailedStarts,
                       " times in vain");
  } else {
    launch.words.emplace_back(kFailedStartFlag);
  }
  LogStatus(absl::StrCat("rejoining: ", termination.status.message()));
  std::erase(launch.words, kFinishingFlag);
  if (termination.finishing) launch.words.emplace_back(kFinishingFlag);
  if (ending.has_trained && !flags.rejoining) launch.words.emplace_back(kRejoiningFlag);
  return launch.Exec();
}

absl::Status AfterRejoining(const absl::Status& dialled, const Address& server) {
  if (!absl::IsDeadlineExceeded(dialled)) return dialled;
  return absl::DeadlineExceededError(
      absl::StrCat("the server at ", server.ToString(),
                   " has not come back. The job may have ended while this worker was out of it"));
}

absl::Status Run(const WorkerFlags& flags, const TaskRegistry& tasks, bool is_subcommand) {
  // A device's process takes no notice of them: it is its agent that decides when to stop.
  CatchStopSignals();
  if (flags.device_process) {
    RunDeviceProcess(tasks);
    return absl::OkStatus();
  }
  EndOnSecondSignal();
  if (!flags.server) return BadInput("--server HOST:PORT is required; see --help");
  // Before CUDA opens its files.
  Launch launch = Launch::OfThisProcess();
  PollConnectionsSeparately();
  WorkerOptions options;
  GRADSUM_ASSIGN_OR_RETURN(options.server, ParsePeerFlag("--server", *flags.server));
  const auto choose_devices = [&] {
    return ChooseDevices(flags.devices.gpus, flags.devices.cpus, CountVisibleGpus);
  };
  // A mistake in the list shouldn't have to wait for the server.
  if (flags.devices.gpus) GRADSUM_RETURN_IF_ERROR(choose_devices().status());
  GRADSUM_ASSIGN_OR_RETURN(*options.hello.mutable_root(), RootFolder(flags.root, ""));

  GRADSUM_ASSIGN_OR_RETURN(const Credentials credentials, Credentials::Load(flags.security));
  options.connect_timeout = ConnectTimeout(flags.connect_timeout);

  const absl::StatusOr<CoordinatorContact> contact =
      DialCoordinator(options.server, credentials,
                      flags.finishing ? kTimeForLastReply : options.connect_timeout, flags.run_id);
  if (StopSignal() != 0 || (flags.finishing && !contact.ok())) return Conclude({}, flags, launch);
  if (!contact.ok()) {
    return flags.rejoining ? AfterRejoining(contact.status(), options.server) : contact.status();
  }
  GRADSUM_RETURN_IF_ERROR(
      EnsurePythonFor(contact->job.task(), tasks, is_subcommand ? "" : "worker"));
  if (flags.run_id == 0) launch.words.push_back(absl::StrCat(kRunFlag, "=", contact->job.run_id()));
  options.hello.set_rejoining(flags.rejoining);
  GRADSUM_ASSIGN_OR_RETURN(const Devices chosen, choose_devices());
  GRADSUM_ASSIGN_OR_RETURN(const UsableDevices usable, LeaveOutFullGpus(chosen, QueryGpuUsage));
  for (const std::string& warning : usable.warnings) options.hello.add_warnings(warning);
  GRADSUM_ASSIGN_OR_RETURN(
      std::unique_ptr<DevicePool> pool,
      flags.devices.StartDevices(usable.devices, SelfCommand(tasks, is_subcommand ? "worker" : ""),
                                 options));
  LogStatus(absl::StrCat("working for the job at ", options.server.ToString()));
  const auto reattach = [&](WorkerEnding& ending) -> std::optional<Attachment> {
    LogStatus(absl::StrCat("rejoining: ", ending.termination.status.message()));
    std::erase(launch.words, kFailedStartFlag);
    const absl::StatusOr<CoordinatorContact> next = DialCoordinator(
        options.server, credentials, options.connect_timeout, contact->job.run_id());
    if (StopSignal() != 0) return std::nullopt;
    if (next.ok()) return Attachment{OpenWorkStream(*next), next->network};
    ending.termination = {AfterRejoining(next.status(), options.server)};
    return std::nullopt;
  };
  return RunWorker(
      options, {OpenWorkStream(*contact), contact->network}, std::move(pool), tasks,
      {reattach, [&](const WorkerEnding& ending) { return Conclude(ending, flags, launch); }});
}

}  // namespace

void DeviceFlags::AddTo(CLI::App& app) {
  CLI::Option* gpu_flag =
      app.add_option("--gpus", gpus,
                     "GPUs to use: 0,1 or all. Default: all, or the CPU on a host with none")
          ->type_name("LIST");
  AddCount(app, "--cpus", cpus, kMaxDevices, "CPU devices to use, one process each")
      ->excludes(gpu_flag);
  AddCount(app, "--threads", threads, 4096, "Threads per device. Default: a share of the cores");
  AddCount(app, "--loaders", loaders, 1024,
           "Processes (for a C++ task, threads) per device that load samples ahead", /*least=*/0);
  AddCount(app, "--bucket-size", bucket_size, int64_t{1} << 40,
           "Floats of gradient that are reduced and sent together");
  AddCount(app, "--connections", connections, 64,
           "Connections to each shard in each direction. Default: by the number of cores");
  AddCount(app, "--max-samples", max_samples, int64_t{1} << 40,
           "The most samples that a device takes in one pass. Default: as many as fit");
  app.add_flag(kNoSharedMemoryFlag, no_shared_memory,
               "Use the network even for shards on this host");
}

absl::StatusOr<std::unique_ptr<DevicePool>> DeviceFlags::StartDevices(
    const Devices& devices, std::vector<std::string> command, WorkerOptions& options) const {
  options.hello.set_max_samples(max_samples.value_or(0));
  options.threads = ThreadsEach(static_cast<int>(devices.size()));
  options.loaders = static_cast<int>(loaders.value_or(0));
  options.shares_memory = !no_shared_memory;
  options.bucket_size = bucket_size.value_or(options.bucket_size);
  options.connections = static_cast<int>(connections.value_or(0));
  return DevicePool::Start(devices, std::move(command));
}

int DeviceFlags::ThreadsEach(int devices) const {
  return static_cast<int>(threads.value_or(std::max(UsableCpus() / devices, 1)));
}

Action DefineWorkerCommand(CLI::App& app, const TaskRegistry& tasks) {
  app.description("Computes gradients for a job, on one or more devices.");
  auto flags = std::make_shared<WorkerFlags>();
  app.add_option("--server", flags->server, "The job's server (required)")->type_name("HOST:PORT");
  flags->devices.AddTo(app);
  app.add_option("--root", flags->root, "Where this host has the job file's folder")
      ->type_name("DIR");
  AddConnectTimeout(app, flags->connect_timeout);
  app.add_flag("--exit-3-on-leave", flags->exit_3_on_leave,
               "After leaving on a signal, exit 3, so that 0 means that the job has finished");
  AddSecurityFlags(app, flags->security, /*listens=*/false);
  app.add_flag(DevicePool::kDeviceFlag, flags->device_process)->group("");
  app.add_flag(kRejoiningFlag, flags->rejoining)->group("");
  app.add_option(kRunFlag, flags->run_id)->group("");
  app.add_flag(kFailedStartFlag)->group("");
  app.add_flag(kFinishingFlag, flags->finishing)->group("");
  return [flags, tasks = WithBuiltInTasks(tasks), is_subcommand = app.get_parent() != nullptr] {
    return Run(*flags, tasks, is_subcommand);
  };
}

TaskRegistry WithBuiltInTasks(const TaskRegistry& tasks) {
  TaskRegistry all;
  all.python = tasks.python;
  AddClassify(all);
  for (const auto& [name, factory] : tasks.factories()) all.Add(name, factory);
  return all;
}

int WorkerMain(int argc, char** argv, const TaskRegistry& tasks) {
  return RunProgram("worker", argc, argv,
                    [&](CLI::App& app) { return DefineWorkerCommand(app, tasks); });
}

}  // namespace gradsum
