#include "server/run_folder/stored_weights.h"

#include <algorithm>
#include <system_error>

#include <absl/strings/numbers.h>

#include "common/base/input_error.h"
#include "common/base/status.h"
#include "common/protocol/plan.h"
#include "common/serialization/model_folder.h"
#include "server/checkpoint/checkpoint_folders.h"
#include "server/checkpoint/manifest.h"
#include "server/checkpoint/safetensors_reader.h"
#include "server/metrics/metrics_log.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

absl::Status CheckWhole(const fs::path& checkpoint) {
  GRADSUM_ASSIGN_OR_RETURN(Manifest manifest, ReadManifest(checkpoint));
  manifest.files.erase(kOptimizerFile);
  return VerifyFiles(checkpoint, manifest);
}

// A model of format 1 or 2 doesn't say how many steps it has had, so the job has to have ended.
bool IsUpToDate(const fs::path& run, const StepFolders& checkpoints, int64_t reached) {
  const absl::StatusOr<SafetensorsReader> model = SafetensorsReader::Open(run / kModelFile);
  if (!model.ok()) return true;
  if (int64_t steps = 0; model->notes().contains(kStepsNote)) {
    return absl::SimpleAtoi(model->notes().at(kStepsNote), &steps) &&
           (steps == reached || reached == 0);
  }
  if (checkpoints.empty()) return true;
  const absl::StatusOr<Manifest> latest = ReadManifest(checkpoints.begin()->second);
  return !latest.ok() || Plan::Of(latest->checkpoint).value_or(Plan()).EndsAt(reached);
}

absl::Status CheckFinished(const fs::path& run) {
  const StepFolders checkpoints = ListSteps(run / "checkpoints", kFinished).value_or(StepFolders());
  const int64_t reached = std::max(MetricsLog::LastStep(run / "metrics.jsonl"),
                                   checkpoints.empty() ? 0 : checkpoints.begin()->first);
  if (IsUpToDate(run, checkpoints, reached)) return absl::OkStatus();
  return BadInput(run.string(), " has trained to step ", reached, " since it wrote its model. ",
                  "Let it finish, or name one of the folders in its checkpoints/. For the older ",
                  "model, name ", (run / kModelFile).string());
}

absl::StatusOr<fs::path> FindInModelFolder(const fs::path& folder) {
  try {
    return ResolveWeights(folder);
  } catch (const InputError& error) {
    return BadInput("cannot read weights from ", folder.string(), ": ", error.what());
  }
}

}  // namespace

absl::StatusOr<fs::path> FindStoredWeights(const fs::path& path) {
  std::error_code absent;
  const bool is_folder = fs::is_directory(path, absent);
  const bool is_ours =
      IsRunFolder(path) || fs::exists(path / kOptimizerFile, absent) ||
      (fs::exists(path / "checkpoints", absent) && fs::exists(path / kModelFile, absent));
  if (is_folder && !is_ours && HasWeightFiles(path)) return FindInModelFolder(path);
  fs::path weights = is_folder ? path / kModelFile : path;
  if (is_folder && !fs::exists(weights, absent)) {
    return BadInput(path.string(),
                    " has no model.safetensors. A run writes it to its --out folder when it ends. ",
                    "For a run that hasn't, name one of the folders in its checkpoints/");
  }
  const fs::path folder = fs::absolute(weights, absent).parent_path();
  if (weights.filename() == kModelFile && fs::exists(folder / kOptimizerFile, absent) &&
      fs::exists(folder / kManifestFile, absent)) {
    if (const absl::Status status = CheckWhole(folder); !status.ok()) {
      return BadInput(path.string(), " is damaged: ", status.message());
    }
  } else if (is_folder) {
    GRADSUM_RETURN_IF_ERROR(CheckFinished(path));
  }
  return weights;
}

}  // namespace gradsum
