#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/flags/command.h"
#include "worker/devices/device_choice.h"
#include "worker/task/registry.h"

namespace gradsum {

struct WorkerOptions;
class DevicePool;

// The flags of every command that runs a task.
struct DeviceFlags {
  static constexpr char kNoSharedMemoryFlag[] = "--no-shared-memory";

  std::optional<std::string> gpus;
  std::optional<int64_t> cpus;
  std::optional<int64_t> threads;
  std::optional<int64_t> loaders;
  std::optional<int64_t> bucket_size;
  std::optional<int64_t> connections;
  std::optional<int64_t> max_samples;
  bool no_shared_memory = false;

  void AddTo(CLI::App& app);

  // --threads, or else an equal part of the cores for each of `devices`.
  int ThreadsEach(int devices) const;

  // Starts the devices' processes with `command`, and fills in what `options` says of them.
  absl::StatusOr<std::unique_ptr<DevicePool>> StartDevices(const Devices& devices,
                                                           std::vector<std::string> command,
                                                           WorkerOptions& options) const;
};

// Makes `app` the worker command: the whole program, or a subcommand of `gradsum`.
Action DefineWorkerCommand(CLI::App& app, const TaskRegistry& tasks);

// `tasks` and the built-in ones.
TaskRegistry WithBuiltInTasks(const TaskRegistry& tasks);

// The `worker` program, able to run `tasks` beside the built-in ones. Returns the exit code.
int WorkerMain(int argc, char** argv, const TaskRegistry& tasks = {});

}  // namespace gradsum
