#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <system_error>

#include <CLI/CLI.hpp>
#include <absl/cleanup/cleanup.h>

#include "cli/commands.h"
#include "cli/export_with_task.h"
#include "common/base/durable_file.h"
#include "common/base/log.h"
#include "common/base/periodic.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"
#include "common/base/text.h"
#include "common/config/home.h"
#include "common/serialization/compiled_names.h"
#include "common/serialization/torch_writer.h"
#include "common/tensor/guard.h"
#include "server/run_folder/stored_weights.h"
#include "worker/worker_command.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

absl::Status CheckDestination(const ExportOptions& options, const fs::path& source) {
  const fs::path& file = options.destination;
  std::error_code ignored;
  if (fs::equivalent(file, source, ignored)) {
    return BadInput(file.string(), " is the file to export from. Choose another name");
  }
  if (fs::exists(file, ignored) && !fs::is_regular_file(file, ignored)) {
    return BadInput(file.string(), " is not a file. Name the file to write, such as model.pt");
  }
  if (!options.force && fs::exists(fs::symlink_status(file, ignored))) {
    return BadInput(file.string(), " exists. Choose another name, or replace it with --force");
  }
  return absl::OkStatus();
}

absl::Status WriteAtomically(const StateDict& tensors, const ExportOptions& options,
                             const fs::path& source) {
  const std::string failure = absl::StrCat("cannot write ", options.destination.string());
  const std::string temporary = absl::StrCat(options.destination.string(), ".", getpid(), ".tmp");
  CatchStopSignals();
  std::ofstream out(temporary, std::ios::binary);
  if (!out) return BadInput(failure, ": ", std::generic_category().message(errno));
  const absl::Cleanup remove_temporary = [&temporary] { unlink(temporary.c_str()); };
  const Periodic signal_watch([&temporary] {
    if (StopSignal() == 0) return;
    unlink(temporary.c_str());
    std::_Exit(ReportExit(StoppedBySignal()));
  });

  GRADSUM_RETURN_IF_ERROR(Guard([&] { WriteTorchFile(tensors, options.key, out); }));
  out.close();
  if (!out) return absl::DataLossError(failure + ": " + std::generic_category().message(errno));
  GRADSUM_RETURN_IF_ERROR(Sync(temporary));
  // The file may have been created since the first check.
  GRADSUM_RETURN_IF_ERROR(CheckDestination(options, source));
  if (std::rename(temporary.c_str(), options.destination.c_str()) != 0) {
    return absl::ErrnoToStatus(errno, failure);
  }
  return absl::OkStatus();
}

// Writes a run's final weights as a file for torch.load(weights_only=True).
absl::Status Export(const ExportOptions& options) {
  GRADSUM_ASSIGN_OR_RETURN(const fs::path source, FindStoredWeights(options.run));
  GRADSUM_RETURN_IF_ERROR(CheckDestination(options, source));
  StateDict tensors;
  GRADSUM_RETURN_IF_ERROR(Guard([&] { tensors = ReadStateDict(source); }));
  for (auto& [name, tensor] : tensors) name = options.prefix + WithoutCompiledPrefix(name);
  GRADSUM_RETURN_IF_ERROR(WriteAtomically(tensors, options, source));
  LogInfo(absl::StrCat("wrote ", Counted(std::ssize(tensors), "tensor"), " to ",
                       options.destination.string()));
  return absl::OkStatus();
}

absl::StatusOr<fs::path> BestCheckpointOf(const fs::path& run) {
  std::error_code absent;
  if (fs::path best = run / "checkpoints/best"; fs::exists(best, absent)) return best;
  return BadInput(run.string(), " has no best checkpoint. A run keeps one if its job has a rule ",
                  "such as `checkpoint: {best: {min: loss}}`");
}

struct ExportFlags {
  ExportOptions options;
  bool best = false;
  bool with_task = false;
};

}  // namespace

Action DefineExportCommand(CLI::App& app, const TaskRegistry& tasks) {
  app.description("Writes a run's weights for torch.load, or in the task's own format.");
  auto flags = std::make_shared<ExportFlags>();
  ExportOptions& options = flags->options;
  const auto add_path = [&](const char* name, std::filesystem::path& path, const char* help) {
    const auto set = [&path](const std::string& text) { path = ExpandHome(text); };
    app.add_option_function<std::string>(name, set, help)->type_name("");
  };
  add_path("DIR", options.run, "The run's --out");
  add_path("FILE", options.destination, "The file to write, or the folder for --with-task");
  app.add_flag("--best", flags->best, "Take the best checkpoint, and not the final weights");
  CLI::Option* with_task =
      app.add_flag("--with-task", flags->with_task, "Have the task's save write a folder");
  app.add_option("--root", options.root, "Where the job file's folder is now")
      ->type_name("DIR")
      ->needs(with_task);
  app.add_option("--key", options.key, "Put the state_dict under this key, such as state_dict")
      ->excludes(with_task);
  app.add_option("--prefix", options.prefix, "Put this before every name, such as module.")
      ->excludes(with_task);
  app.add_flag("--force", options.force, "Replace files that exist");
  return [flags, tasks = WithBuiltInTasks(tasks)]() -> absl::Status {
    ExportOptions chosen = flags->options;
    if (chosen.destination.empty()) return BadInput("DIR and FILE are required; see --help");
    if (flags->best) {
      GRADSUM_ASSIGN_OR_RETURN(chosen.run, BestCheckpointOf(chosen.run));
    }
    return flags->with_task ? ExportWithTask(chosen, tasks) : Export(chosen);
  };
}

}  // namespace gradsum
