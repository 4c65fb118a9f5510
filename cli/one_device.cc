#include <functional>
#include <iostream>
#include <memory>

#include <CLI/CLI.hpp>
#include <absl/time/clock.h>

#include "cli/commands.h"
#include "common/base/input_error.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/config/home.h"
#include "common/config/job_file.h"
#include "common/tensor/compute_threads.h"
#include "common/tensor/guard.h"
#include "server/metrics/metrics_log.h"
#include "server/run_folder/stored_weights.h"
#include "server/server_command.h"
#include "worker/devices/device_choice.h"
#include "worker/devices/device_group.h"
#include "worker/model/load_workload.h"
#include "worker/model/starting_weights.h"
#include "worker/task/python_support.h"
#include "worker/verify/evaluation.h"
#include "worker/verify/verify.h"
#include "worker/worker_command.h"

namespace gradsum {
namespace {

struct OneDeviceFlags {
  std::optional<std::string> job;
  std::vector<std::string> overrides;
  DeviceFlags devices;
};

std::shared_ptr<OneDeviceFlags> AddOneDeviceFlags(CLI::App& app) {
  auto flags = std::make_shared<OneDeviceFlags>();
  AddJobArguments(app, flags->job, flags->overrides);
  flags->devices.AddTo(app);
  for (const char* flag :
       {"--bucket-size", "--connections", "--max-samples", DeviceFlags::kNoSharedMemoryFlag}) {
    app.remove_option(app.get_option(flag));
  }
  return flags;
}

absl::Status WithWorkload(const OneDeviceFlags& flags, const TaskRegistry& tasks,
                          const std::function<void(Workload&, const v1::Job&, c10::Device)>& use) {
  if (!flags.job) return BadInput("a job file is required; see --help");
  GRADSUM_ASSIGN_OR_RETURN(const v1::Job job, LoadJob(*flags.job, flags.overrides));
  GRADSUM_RETURN_IF_ERROR(EnsurePythonFor(job.task(), tasks, ""));
  GRADSUM_ASSIGN_OR_RETURN(const Devices devices,
                           ChooseDevices(flags.devices.gpus, flags.devices.cpus, CountVisibleGpus));
  if (devices.size() > 1) LogInfo("this command runs on " + DeviceName(devices[0], 0) + " alone");
  return Guard([&] {
    const std::unique_ptr<Backend> backend = OpenBackend({devices[0]}, 0);
    UseComputeThreads(flags.devices.ThreadsEach(1));
    const auto loaders = static_cast<int>(flags.devices.loaders.value_or(0));
    use(*LoadWorkload(job, tasks, backend->device(), loaders), job, backend->device());
  });
}

// Reports on standard output, and fails if splitting a batch changes the result, or if that could
// not be judged.
absl::Status Verify(const OneDeviceFlags& flags, const TaskRegistry& tasks) {
  return WithWorkload(flags, tasks, [](Workload& workload, const v1::Job& job, c10::Device device) {
    if (const std::string warning = LoadStartingWeights(job, workload); !warning.empty()) {
      LogWarning(warning);
    }
    TaskRunner runner(job, workload, device);
    const absl::Status verified = VerifySplitting(runner, std::cout);
    std::cout.flush();
    ThrowIfError(verified);
  });
}

// Prints the evaluation's record on standard output.
absl::Status EvaluateWeights(const OneDeviceFlags& flags, const TaskRegistry& tasks,
                             const std::filesystem::path& weights) {
  GRADSUM_ASSIGN_OR_RETURN(const std::filesystem::path file, FindStoredWeights(weights));
  return WithWorkload(
      flags, tasks, [&](Workload& workload, const v1::Job& job, c10::Device device) {
        LoadAllWeights(file, workload);
        TaskRunner runner(job, workload, device);
        if (runner.evaluation_size() == 0) throw InputError("the task has no evaluation set");
        TaskStudy study(runner);
        study.TryEvaluation();
        Record record =
            ToRecord(EvaluateAlone(runner, study, runner.evaluation_size(), job.batch_size()));
        record.evaluation = true;
        record.workers = 1;
        std::cout << ToJsonLine(record, absl::Now()) << std::flush;
      });
}

}  // namespace

Action DefineVerifyCommand(CLI::App& app, const TaskRegistry& tasks) {
  app.description("Checks whether splitting a batch changes the task's losses or gradients.");
  return [flags = AddOneDeviceFlags(app), tasks = WithBuiltInTasks(tasks)] {
    return Verify(*flags, tasks);
  };
}

Action DefineEvalCommand(CLI::App& app, const TaskRegistry& tasks) {
  app.description("Evaluates a file of weights, and prints the result as JSON.");
  auto weights = std::make_shared<std::string>();
  app.add_option("--weights", *weights, "A file of weights, or a model's folder (required)")
      ->type_name("FILE");
  return [flags = AddOneDeviceFlags(app), weights, tasks = WithBuiltInTasks(tasks)] {
    if (weights->empty()) return BadInput("--weights FILE is required; see --help");
    return EvaluateWeights(*flags, tasks, ExpandHome(*weights));
  };
}

}  // namespace gradsum
