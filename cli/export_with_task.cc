#include "cli/export_with_task.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <map>
#include <system_error>
#include <vector>

#include <ATen/core/grad_mode.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include "common/base/durable_file.h"
#include "common/base/log.h"
#include "common/base/periodic.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"
#include "common/base/text.h"
#include "common/config/job_file.h"
#include "common/flags/root_flag.h"
#include "common/protocol/snapshot.h"
#include "common/serialization/state_dict.h"
#include "common/tensor/guard.h"
#include "server/checkpoint/checkpoint_folders.h"
#include "server/checkpoint/manifest.h"
#include "server/metrics/metrics_log.h"
#include "server/run_folder/stored_weights.h"
#include "worker/model/load_workload.h"
#include "worker/model/starting_weights.h"
#include "worker/model/task_runner.h"
#include "worker/task/python_support.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

struct Source {
  fs::path weights;
  // Has only the job if the run left no checkpoint of these weights.
  v1::Checkpoint checkpoint;
  // Empty in that case.
  fs::path checkpoint_folder;
};

// A run's job.yaml says in its first line where the job file was.
absl::StatusOr<v1::Job> ReadWrittenJob(const fs::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  absl::string_view folder = line;
  if (!absl::ConsumePrefix(&folder, kWrittenJobMark)) {
    return BadInput("--with-task needs the folder of a run or of a checkpoint, which ",
                    file.parent_path().string(), " is not");
  }
  GRADSUM_ASSIGN_OR_RETURN(v1::Job job, LoadJob(file, {}));
  job.set_folder(std::string(folder));
  return job;
}

absl::StatusOr<Source> FindSource(const fs::path& run) {
  Source source;
  GRADSUM_ASSIGN_OR_RETURN(source.weights, FindStoredWeights(run));
  const fs::path last =
      StepFolder(run / "checkpoints", MetricsLog::LastStep(run / "metrics.jsonl"));
  for (const fs::path& folder : {run, last}) {
    if (std::error_code absent; !fs::exists(folder / kManifestFile, absent)) continue;
    GRADSUM_ASSIGN_OR_RETURN(const Manifest manifest, ReadManifest(folder));
    GRADSUM_RETURN_IF_ERROR(WithContext(VerifyFiles(folder, manifest), folder.string()));
    return Source{folder / kModelFile, manifest.checkpoint, folder};
  }
  GRADSUM_ASSIGN_OR_RETURN(*source.checkpoint.mutable_job(), ReadWrittenJob(run / "job.yaml"));
  return source;
}

// gradsum.train keeps the task's class in the run's folder, which may have moved since.
void PreferStoredTask(const fs::path& run, v1::Job& job) {
  const std::string name = fs::path(job.task()).filename();
  if (!absl::StrContains(name, ".pkl:")) return;
  for (const fs::path& folder : {run, run / "../.."}) {
    if (std::error_code absent; fs::exists(folder / name.substr(0, name.rfind(':')), absent)) {
      return job.set_task(fs::canonical(folder) / name);
    }
  }
}

TaskState ReadTaskState(const Source& source) {
  TaskState state = {source.checkpoint.task_state()};
  if (state.tree.empty()) return state;
  const StateDict stored = ReadStateDict(source.checkpoint_folder / kOptimizerFile);
  std::map<std::string, at::Tensor> by_name(stored.begin(), stored.end());
  while (const auto next = by_name.extract(NameOfTaskTensor(state.tensors.size()))) {
    state.tensors.push_back(next.mapped().clone());
  }
  return state;
}

// Leaves the model in eval mode, which may change its weights, as when it folds an adapter in.
void Restore(const Source& source, Workload& workload) {
  if (source.checkpoint_folder.empty()) {
    // The final model has those changes already.
    workload.SetMode(Workload::Mode::kEval);
    LoadAllWeights(source.weights, workload);
    return workload.OnStateWritten();
  }
  // Calls configure_optimizers, which makes the objects that the task's state belongs to.
  TaskRunner runner(source.checkpoint.job(), workload, c10::kCPU);
  const at::NoGradGuard no_grad;
  LoadAllWeights(source.weights, workload);
  workload.OnStateWritten();
  for (const auto& [name, value] : source.checkpoint.attributes()) {
    if (!runner.state().IsFlag(name)) workload.attributes().Set(name, value);
  }
  workload.update().Load(ReadTaskState(source));
  workload.SetMode(Workload::Mode::kEval);
}

absl::Status CheckFolder(const ExportOptions& options) {
  const fs::path& folder = options.destination;
  std::error_code absent;
  if (!fs::exists(folder, absent)) return absl::OkStatus();
  if (!fs::is_directory(folder, absent)) return BadInput(folder.string(), " is not a folder");
  if (fs::exists(folder / "metrics.jsonl", absent) || fs::exists(folder / kManifestFile, absent)) {
    return BadInput(folder.string(), " holds a run or a checkpoint. Choose another folder");
  }
  if (options.force || fs::is_empty(folder, absent)) return absl::OkStatus();
  return BadInput(folder.string(), " is not empty. Choose another folder, or replace its files ",
                  "with --force");
}

// Other files in `to` stay. Returns how many were moved.
int64_t MoveFiles(const fs::path& from, const fs::path& to) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(from)) {
    if (!entry.is_directory()) files.push_back(entry.path().lexically_relative(from));
  }
  for (const fs::path& file : files) ThrowIfError(Sync(from / file));
  for (const fs::path& file : files) {
    fs::create_directories((to / file).parent_path());
    fs::rename(from / file, to / file);
  }
  return std::ssize(files);
}

}  // namespace

absl::Status ExportWithTask(const ExportOptions& options, const TaskRegistry& tasks) {
  GRADSUM_RETURN_IF_ERROR(CheckFolder(options));
  GRADSUM_ASSIGN_OR_RETURN(Source source, FindSource(options.run));
  v1::Job& job = *source.checkpoint.mutable_job();
  GRADSUM_ASSIGN_OR_RETURN(*job.mutable_folder(), RootFolder(options.root, job.folder()));
  if (std::error_code absent; !fs::is_directory(job.folder(), absent)) {
    return BadInput("the run's job file was in ", job.folder(), ", which is gone. Say where the ",
                    "task's files are now with --root");
  }
  PreferStoredTask(options.run, job);
  GRADSUM_RETURN_IF_ERROR(EnsurePythonFor(job.task(), tasks, ""));

  return Guard([&] {
    const std::unique_ptr<Workload> workload = LoadWorkload(job, tasks, c10::kCPU, /*loaders=*/0);
    Restore(source, *workload);

    // The task writes into a folder of its own, so that a save which fails replaces nothing.
    const bool is_new = fs::create_directories(options.destination);
    const fs::path staging = fs::absolute(options.destination) / absl::StrCat(".saving-", getpid());
    const auto tidy_up = [&] {
      std::error_code ignored;
      fs::remove_all(staging, ignored);
      if (is_new) fs::remove(options.destination, ignored);
    };
    CatchStopSignals();
    const absl::Cleanup tidy_up_at_the_end = tidy_up;
    const Periodic signal_watch([&] {
      if (StopSignal() == 0) return;
      tidy_up();
      std::_Exit(ReportExit(StoppedBySignal()));
    });
    fs::create_directory(staging);
    workload->Save(staging, !source.checkpoint_folder.empty());
    const int64_t files = MoveFiles(staging, options.destination);
    if (files == 0) throw InputError("the task's save wrote no file into the folder it was given");
    LogInfo(absl::StrCat("wrote ", Counted(files, "file"), " to ", options.destination.string()));
  });
}

}  // namespace gradsum
