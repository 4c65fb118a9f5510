#include "cli/one_device.h"

#include <functional>
#include <iostream>

#include <absl/time/clock.h>

#include "common/base/input_error.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/config/job_file.h"
#include "common/tensor/compute_threads.h"
#include "common/tensor/guard.h"
#include "server/metrics/metrics_log.h"
#include "server/run_folder/stored_weights.h"
#include "worker/devices/device_choice.h"
#include "worker/devices/device_group.h"
#include "worker/model/load_workload.h"
#include "worker/model/starting_weights.h"
#include "worker/task/python_support.h"
#include "worker/verify/evaluation.h"
#include "worker/verify/verify.h"

namespace gradsum {
namespace {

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

}  // namespace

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

absl::Status EvaluateWeights(const OneDeviceFlags& flags, const TaskRegistry& tasks,
                             const std::filesystem::path& weights) {
  GRADSUM_ASSIGN_OR_RETURN(const std::filesystem::path file, FindStoredWeights(weights));
  return WithWorkload(
      flags, tasks, [&](Workload& workload, const v1::Job& job, c10::Device device) {
        LoadAllWeights(file, workload);
        TaskRunner runner(job, workload, device);
        if (runner.size(Split::kEval) == 0) throw InputError("the task has no evaluation set");
        TaskStudy study(runner);
        study.TryEvaluation();
        Record record =
            ToRecord(EvaluateAlone(runner, study, runner.size(Split::kEval), job.batch_size()));
        record.evaluation = true;
        record.workers = 1;
        std::cout << ToJsonLine(record, absl::Now()) << std::flush;
      });
}

}  // namespace gradsum
