#include "server/run_folder/allowed_changes.h"

#include <algorithm>
#include <vector>

#include "common/base/status.h"
#include "common/config/consistency.h"
#include "common/config/job_changes.h"
#include "common/config/job_file.h"
#include "common/config/optimizer_state.h"
#include "common/config/suggest.h"
#include "server/checkpoint/sharded_state.h"

namespace gradsum {
namespace {

absl::Status CheckHasArrays(const v1::TensorSpec& spec, const std::vector<std::string>& stored,
                            const std::vector<std::string>& needed) {
  for (const std::string& array : needed) {
    if (std::ranges::count(stored, array) > 0) continue;
    return BadInput("its optimizer has kept no ", array, " for \"", spec.names(0), "\"");
  }
  return absl::OkStatus();
}

absl::Status CheckStateCarriesOver(const v1::Checkpoint& checkpoint, const v1::Job& job) {
  if (HasLocalSteps(job) != HasLocalSteps(checkpoint.job()) ||
      (job.consistency().mode() != checkpoint.job().consistency().mode() &&
       !checkpoint.position().owed_batches().empty())) {
    return BadInput("its state doesn't carry over to that consistency.mode");
  }
  if (HasOwnOptimizer(job) != HasOwnOptimizer(checkpoint.job())) {
    return BadInput(
        HasOwnOptimizer(job)
            ? "the state of its `optimizer` doesn't carry over to the task's own optimizer"
            : "the state of the task's own optimizer doesn't carry over to the job's `optimizer`");
  }
  const v1::Optimizer before = ShardOptimizer(checkpoint.job());
  const v1::Optimizer now = ShardOptimizer(job);
  const v1::Schema& schema = checkpoint.model().schema();
  for (const v1::Table& table : schema.tables()) {
    GRADSUM_RETURN_IF_ERROR(
        CheckHasArrays(table.tensor(), StateNames(before, table), StateNames(now, table)));
  }
  if (HasOwnOptimizer(job)) return absl::OkStatus();
  for (const v1::TensorSpec& spec : schema.parameters()) {
    GRADSUM_RETURN_IF_ERROR(
        CheckHasArrays(spec, StateNames(RuleFor(before, spec)), StateNames(RuleFor(now, spec))));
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
