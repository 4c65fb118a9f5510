#include "worker/worker_command.h"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <utility>

#include <CLI/CLI.hpp>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/usable_cpus.h"
#include "common/job/home.h"
#include "worker/task/python_support.h"
#include "worker/tasks/classify/classify.h"
#include "worker/worker.h"

namespace gradsum {
namespace {

struct WorkerFlags {
  std::optional<std::string> server;
  DeviceFlags devices;
  std::optional<std::string> root;
  std::optional<int64_t> connect_timeout;
  bool device_process = false;
};

absl::Status Run(const WorkerFlags& flags, const TaskRegistry& tasks, bool is_subcommand) {
  if (flags.device_process) {
    RunDeviceProcess(tasks);
    return absl::OkStatus();
  }
  if (!flags.server) return BadInput("--server HOST:PORT is required; see --help");
  HubOptions options;
  GRADSUM_ASSIGN_OR_RETURN(options.server, ParsePeerFlag("--server", *flags.server));
  const auto choose_devices = [&] {
    return ChooseDevices(flags.devices.gpus, flags.devices.cpus, CountVisibleGpus);
  };
  // A mistake in the list shouldn't have to wait for the server.
  if (flags.devices.gpus) GRADSUM_RETURN_IF_ERROR(choose_devices().status());
  options.loaders = static_cast<int>(flags.devices.loaders.value_or(0));
  options.bucket_size = flags.devices.bucket_size.value_or(options.bucket_size);
  if (flags.root) {
    options.root = std::filesystem::absolute(ExpandHome(*flags.root));
    if (std::error_code ignored; !std::filesystem::is_directory(*options.root, ignored)) {
      return BadInput("--root ", *flags.root, " is not a folder");
    }
  }

  GRADSUM_ASSIGN_OR_RETURN(const CoordinatorContact contact,
                           DialCoordinator(options.server, ConnectTimeout(flags.connect_timeout)));
  GRADSUM_RETURN_IF_ERROR(
      EnsurePythonFor(contact.job.task(), tasks, is_subcommand ? "" : "worker"));
  GRADSUM_ASSIGN_OR_RETURN(const Devices devices, choose_devices());
  options.threads = flags.devices.ThreadsEach(static_cast<int>(devices.size()));
  GRADSUM_ASSIGN_OR_RETURN(const std::unique_ptr<Team> team,
                           Team::Start(devices, SelfCommand(tasks, is_subcommand ? "worker" : "")));
  LogStatus(absl::StrCat("working for the job at ", options.server.ToString()));
  GRADSUM_RETURN_IF_ERROR(RunWorker(options, OpenWorkStream(contact.channel), *team, tasks));
  LogStatus("the job has finished");
  return absl::OkStatus();
}

}  // namespace

void DeviceFlags::AddTo(CLI::App& app) {
  CLI::Option* gpu_flag =
      app.add_option("--gpus", gpus, "GPUs to use: 0,1 or all. Default: all, else the CPU")
          ->type_name("LIST");
  AddCount(app, "--cpus", cpus, 1024, "CPU devices to use, one process each")->excludes(gpu_flag);
  AddCount(app, "--threads", threads, 4096, "Threads per device. Default: a share of the cores");
  AddCount(app, "--loaders", loaders, 1024,
           "Processes (for a C++ task, threads) per device that load samples ahead", /*least=*/0);
  AddCount(app, "--bucket-size", bucket_size, int64_t{1} << 40,
           "Floats of gradient that are reduced and sent together");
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
  app.add_flag(Team::kDeviceFlag, flags->device_process)->group("");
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
