#include "server/checkpoint/retention.h"

#include <algorithm>

#include "common/base/durable_file.h"
#include "common/base/fault_point.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "server/checkpoint/checkpoint_folders.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

constexpr char kBestLink[] = "best";

// Empty until an evaluation has been the best.
fs::path BestFolder(const fs::path& root, const v1::Position& position) {
  return position.best().step() > 0 ? StepFolder(root, position.best().step()) : fs::path();
}

absl::Status MoveLink(const fs::path& link, const fs::path& best) {
  std::error_code error;
  const bool is_link = fs::is_symlink(link, error);
  if (!fs::is_directory(best, error)) {
    if (is_link && !fs::exists(link, error)) fs::remove(link, error);
    return absl::OkStatus();
  }
  if (!is_link && fs::exists(link, error)) {
    return absl::AlreadyExistsError(absl::StrCat(link.string(), " is in the way; move it"));
  }
  if (fs::read_symlink(link, error) == best.filename()) return absl::OkStatus();
  const fs::path partial = link.string() + kPartial;
  fs::remove(partial, error);
  fs::create_directory_symlink(best.filename(), partial, error);
  GRADSUM_RETURN_IF_ERROR(FolderStatus(error, "create", link));
  GRADSUM_RETURN_IF_ERROR(Rename(partial, link));
  return Sync(link.parent_path());
}

// Renames first, so that no crash leaves half a checkpoint under a finished one's name.
absl::Status Remove(const fs::path& root, int64_t step) {
  const fs::path pruned = StepFolder(root, step, kPruned);
  GRADSUM_RETURN_IF_ERROR(Rename(StepFolder(root, step), pruned));
  GRADSUM_RETURN_IF_ERROR(Sync(root));
  FaultPoint("checkpoint_prune");
  RemoveCheckpointFiles(pruned);
  return absl::OkStatus();
}

void WarnIfFailed(const absl::Status& status, absl::string_view outcome) {
  if (!status.ok()) LogWarning(absl::StrCat(outcome, ": ", status.message()));
}

}  // namespace

void LinkBest(const fs::path& root, const v1::Position& latest) {
  const fs::path best = BestFolder(root, latest);
  WarnIfFailed(MoveLink(root / kBestLink, best),
               absl::StrCat("the best checkpoint, ", best.string(), ", has no link"));
}

void Prune(const fs::path& root, const v1::Position& latest, int64_t keep) {
  const absl::StatusOr<StepFolders> folders = ListSteps(root, kFinished);
  if (!folders.ok()) return WarnIfFailed(folders.status(), "old checkpoints stay");
  const fs::path best = BestFolder(root, latest);
  int64_t to_keep = std::max<int64_t>(keep, 1);
  for (const auto& [step, folder] : *folders) {
    if (step > latest.steps() || to_keep-- > 0) continue;
    std::error_code absent;
    if (folder == best || fs::equivalent(folder, root / kBestLink, absent) ||
        fs::is_symlink(folder, absent)) {
      continue;
    }
    WarnIfFailed(Remove(root, step), "an old checkpoint stays");
  }
}

}  // namespace gradsum
