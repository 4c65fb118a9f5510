#include "server/run_folder/allowed_changes.h"

#include <algorithm>
#include <vector>

#include "common/base/status.h"
#include "common/config/consistency.h"
#include "common/config/job_changes.h"
#include "common/config/job_file.h"
#include "common/config/optimizer_state.h"
#include "common/config/suggest.h"
#include "common/layout/layout.h"

namespace gradsum {
namespace {

absl::Status CheckStateCarriesOver(const v1::Checkpoint& checkpoint, const v1::Job& job) {
  if (HasLocalSteps(job) != HasLocalSteps(checkpoint.job()) ||
      (job.consistency().mode() != checkpoint.job().consistency().mode() &&
       !checkpoint.position().owed_batches().empty())) {
    return BadInput("its state doesn't carry over to that consistency.mode");
  }
  const v1::Optimizer before = ShardOptimizer(checkpoint.job());
  const v1::Optimizer now = ShardOptimizer(job);
  for (const v1::TensorSpec& spec : ShardedTensors(checkpoint.model().schema())) {
    const std::vector<std::string> stored = StateNames(RuleFor(before, spec));
    for (const std::string& array : StateNames(RuleFor(now, spec))) {
      if (std::ranges::count(stored, array) > 0) continue;
      return BadInput("its optimizer has kept no ", array, " for \"", spec.names(0), "\"");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckChangeKey(const std::string& key) {
  std::vector<std::string> keys = JobKeys();
  keys.insert(keys.end(), {"data", "eval"});
  const std::string first = key.substr(0, key.find('.'));
  if (std::ranges::count(keys, first) > 0 && key.find('=') == std::string::npos) {
    return absl::OkStatus();
  }
  return BadInput("--allow-change takes a key alone, not \"", key, "\"; ",
                  Suggest(first.substr(0, first.find('=')), keys));
}

absl::Status CheckMayResume(const v1::Checkpoint& checkpoint, const v1::Job& job,
                            const std::set<std::string>& allowed) {
  std::string problems;
  std::string flags;
  for (const JobChange& change : IncompatibleChanges(checkpoint.job(), job)) {
    const auto covers = [&](const std::string& key) {
      return (change.key + ".").starts_with(key + ".");
    };
    if (std::ranges::any_of(allowed, covers)) continue;
    absl::StrAppend(&problems, "\n", change.text);
    if (!change.key.empty()) absl::StrAppend(&flags, " --allow-change ", change.key);
  }
  if (const absl::Status status = CheckStateCarriesOver(checkpoint, job); !status.ok()) {
    return BadInput(problems, "\n", status.message(), "\nUndo that, or choose another --out");
  }
  if (problems.empty()) return absl::OkStatus();
  return BadInput(problems, "\nUndo that, or go on with", flags, ", or choose another --out");
}

}  // namespace gradsum
