#include "cli/train.h"

#include <memory>
#include <string>
#include <thread>
#include <vector>

#include <absl/strings/str_join.h>
#include <absl/synchronization/notification.h>
#include <absl/time/clock.h>

#include "common/base/child_process.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/step/shares.h"
#include "common/tensor/compute_threads.h"
#include "worker/task/python_support.h"
#include "worker/worker.h"

namespace gradsum {
namespace {

using Children = std::vector<std::unique_ptr<ChildProcess>>;

// Kernel launches, not the cache, are what a shard on a GPU has to save.
constexpr int64_t kGpuChunkSize = int64_t{1} << 22;

constexpr absl::Duration kTimeToExit = absl::Seconds(20);

// Each worker has all of the CPU devices asked for, or its part of the GPUs.
std::vector<std::string> WorkerCommand(const TrainFlags& flags, const TaskRegistry& tasks,
                                       const Devices& devices, int worker, const Address& server) {
  const auto workers = static_cast<int>(flags.workers.value_or(1));
  const auto count = static_cast<int>(devices.size());
  const bool cpus = devices[0] == kCpu;
  std::vector<std::string> command = SelfCommand(tasks, "worker");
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
  return command;
}

// Ends the job when it can only wait for a process that is gone. Nobody else is going to join it.
void Supervise(JobServer& server, Children& shards, Children& workers,
               const absl::Notification& ended) {
  while (!ended.WaitForNotificationWithTimeout(absl::Milliseconds(100))) {
    for (const auto& shard : shards) {
      if (const auto ending = shard->WaitUntil(absl::InfinitePast()); ending && !ending->ok()) {
        server.Abort(WithContext(*ending, "lost a shard"));
      }
    }
    size_t failed = 0;
    absl::Status last;
    for (const auto& worker : workers) {
      if (const auto ending = worker->WaitUntil(absl::InfinitePast()); ending && !ending->ok()) {
        ++failed;
        last = *ending;
      }
    }
    if (failed > 0 && (failed == workers.size() || !server.TrainingHasBegun())) {
      server.Abort(WithContext(last, "too few workers are left"));
    }
  }
}

absl::Status RunOwnWorker(const TrainFlags& flags, const Devices& devices, bool shard_on_device,
                          JobServer& server, const TaskRegistry& tasks) {
  HubOptions options{.server = server.address(),
                     .threads = flags.devices.ThreadsEach(static_cast<int>(devices.size())),
                     .loaders = static_cast<int>(flags.devices.loaders.value_or(0)),
                     .link_to_own_shard = [&] { return server.LinkToOwnShard(); },
                     .shard_on_device = shard_on_device};
  options.bucket_size = flags.devices.bucket_size.value_or(options.bucket_size);
  GRADSUM_ASSIGN_OR_RETURN(const auto team, Team::Start(devices, SelfCommand(tasks, "worker")));
  return RunWorker(options, server.OpenLocalWorkStream(), *team, tasks);
}

}  // namespace

absl::Status Train(const TrainFlags& flags, const TaskRegistry& tasks) {
  GRADSUM_ASSIGN_OR_RETURN(JobServer::Options options, flags.job.ToOptions());
  GRADSUM_RETURN_IF_ERROR(EnsurePythonFor(options.job.task(), tasks, ""));
  GRADSUM_ASSIGN_OR_RETURN(const Devices devices,
                           ChooseDevices(flags.devices.gpus, flags.devices.cpus, CountVisibleGpus));
  const int64_t worker_processes = flags.workers.value_or(0);
  if (devices[0] != kCpu && worker_processes > std::ssize(devices)) {
    return BadInput("--workers ", worker_processes, " can't share ",
                    Counted(std::ssize(devices), "GPU"), ": each needs at least one");
  }
  options.coordinator.min_workers = static_cast<int>(flags.workers.value_or(1));
  const bool shard_on_gpu = worker_processes == 0 && options.coordinator.shards == 1 &&
                            devices.size() == 1 && devices[0] != kCpu;
  if (shard_on_gpu) {
    options.shard_gpu = devices[0];
    options.coordinator.max_chunk_size = flags.job.chunk_size.value_or(kGpuChunkSize);
  }
  UseComputeThreads(1);
  GRADSUM_ASSIGN_OR_RETURN(const auto server, JobServer::Start(options));

  Children shards(options.coordinator.shards - 1);
  std::vector<std::string> join = SelfCommand(tasks, "server");
  join.push_back("--join=" + server->address().ToString());
  for (auto& shard : shards) {
    GRADSUM_ASSIGN_OR_RETURN(shard, ChildProcess::Start(join));
  }
  Children workers(worker_processes);
  for (int i = 0; i < worker_processes; ++i) {
    GRADSUM_ASSIGN_OR_RETURN(workers[i], ChildProcess::Start(WorkerCommand(flags, tasks, devices, i,
                                                                           server->address())));
  }

  absl::Status status;
  {
    absl::Notification ended;
    const std::jthread supervisor([&] { Supervise(*server, shards, workers, ended); });
    const std::jthread serving([&] {
      status = server->RunToEnd();
      ended.Notify();
    });
    if (worker_processes == 0) {
      server->Abort(RunOwnWorker(flags, devices, shard_on_gpu, *server, tasks));
    }
  }
  const absl::Time deadline = absl::Now() + (status.ok() ? kTimeToExit : absl::ZeroDuration());
  for (const Children* children : {&workers, &shards}) {
    for (const auto& child : *children) child->WaitUntil(deadline);
  }
  return status;
}

}  // namespace gradsum
