#include "server/checkpoint/checkpoint_store.h"

#include <algorithm>
#include <string>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>

#include "common/base/durable_file.h"
#include "common/base/fault_point.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "server/checkpoint/checkpoint_folders.h"
#include "server/checkpoint/manifest.h"
#include "server/checkpoint/read_tensors.h"
#include "server/checkpoint/write_tensors.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

constexpr char kBestLink[] = "best";

absl::StatusOr<Manifest> ReadVerified(const fs::path& root, int64_t step) {
  const fs::path folder = StepFolder(root, step);
  GRADSUM_ASSIGN_OR_RETURN(Manifest manifest, ReadManifest(folder));
  if (const int64_t found = manifest.checkpoint.position().steps(); found != step) {
    return absl::DataLossError(absl::StrCat("its manifest is that of step ", found));
  }
  GRADSUM_RETURN_IF_ERROR(VerifyFiles(folder, manifest));
  return manifest;
}

absl::StatusOr<StoredCheckpoint> Load(const fs::path& root, int64_t step, FrozenFile& frozen) {
  GRADSUM_ASSIGN_OR_RETURN(Manifest manifest, ReadVerified(root, step));
  return ReadUntrained(StepFolder(root, step), std::move(manifest), frozen);
}

absl::Status WriteFolder(const fs::path& root, Manifest manifest, const UntrainedBytes& untrained,
                         const ShardedState& sharded, const CheckpointStore::ChunkSource& source,
                         SnapshotSource* snapshot, const std::vector<bool>& unchanged,
                         FrozenFile& frozen) {
  const int64_t step = manifest.checkpoint.position().steps();
  const fs::path folder = StepFolder(root, step);
  absl::StatusOr<Manifest> existing = ReadVerified(root, step);
  if (existing.ok() && !existing->from_snapshot && !manifest.from_snapshot) {
    manifest.files = std::move(existing->files);
    manifest.frozen = std::move(existing->frozen);
    FaultPoint("checkpoint_manifest");
    return WriteManifest(folder, manifest);
  }

  GRADSUM_RETURN_IF_ERROR(RemoveLeftovers(root));
  const fs::path partial = StepFolder(root, step, kPartial);
  const absl::Cleanup remove_partial = [&] { RemoveCheckpointFiles(partial); };
  std::error_code error;
  fs::create_directories(partial, error);
  GRADSUM_RETURN_IF_ERROR(FolderStatus(error, "create", partial));
  // The root itself may be new.
  GRADSUM_RETURN_IF_ERROR(Sync(root / ".."));

  const v1::Schema& schema = manifest.checkpoint.model().schema();
  if (std::ssize(untrained) != schema.untrained_size() ||
      std::ranges::count(untrained, nullptr) > 0) {
    return absl::InternalError("a buffer or frozen parameter is missing");
  }
  GRADSUM_RETURN_IF_ERROR(frozen.WriteIfNeeded(root, schema, untrained, unchanged));
  manifest.frozen = frozen.summary();
  GRADSUM_RETURN_IF_ERROR(
      WriteTensors(partial, schema, untrained, frozen, sharded, source, snapshot));
  // Chunks don't come in the files' order, so the hashes are read back, mostly from the page cache.
  for (const char* name : kTensorFiles) {
    GRADSUM_ASSIGN_OR_RETURN(manifest.files[name], Summarize(partial / name));
  }
  FaultPoint("checkpoint_manifest");
  GRADSUM_RETURN_IF_ERROR(WriteManifest(partial, manifest));
  FaultPoint("checkpoint_rename");
  if (existing.ok()) return ReplaceWithPartial(root, step);
  if (fs::exists(fs::symlink_status(folder, error))) GRADSUM_RETURN_IF_ERROR(SetAside(folder));
  GRADSUM_RETURN_IF_ERROR(Rename(partial, folder));
  return Sync(root);
}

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

// For upkeep after a checkpoint that is whole and durable, where a failure loses nothing.
void WarnIfFailed(const absl::Status& status, absl::string_view outcome) {
  if (!status.ok()) LogWarning(absl::StrCat(outcome, ": ", status.message()));
}

// Points the link `best` at the best step. If that step has no checkpoint, the link stays as it is,
// unless it leads nowhere.
void LinkBest(const fs::path& root, const v1::Position& latest) {
  const fs::path best = BestFolder(root, latest);
  WarnIfFailed(MoveLink(root / kBestLink, best),
               absl::StrCat("the best checkpoint, ", best.string(), ", has no link"));
}

}  // namespace

absl::StatusOr<std::optional<StoredCheckpoint>> CheckpointStore::FindLatest() {
  GRADSUM_RETURN_IF_ERROR(RestoreReplaced(folder_));
  GRADSUM_ASSIGN_OR_RETURN(const StepFolders finished, ListSteps(folder_, kFinished));
  GRADSUM_ASSIGN_OR_RETURN(const StepFolders partial, ListSteps(folder_, kPartial));
  std::optional<StoredCheckpoint> latest;
  std::vector<std::string> damage;
  for (const auto& [step, folder] : finished) {
    absl::StatusOr<StoredCheckpoint> stored = Load(folder_, step, frozen_);
    if (stored.ok()) {
      latest = *std::move(stored);
      break;
    }
    if (absl::IsInvalidArgument(stored.status())) return stored.status();
    damage.push_back(absl::StrCat(folder.string(), " is damaged: ", stored.status().message()));
  }
  if (!latest && !damage.empty()) {
    return BadInput("no checkpoint in ", folder_.string(),
                    " is whole. Restore one, or choose another --out to start afresh\n",
                    absl::StrJoin(damage, "\n"));
  }
  const std::string remedy =
      latest ? "; falling back to " + latest->folder.filename().string() : "; ignoring it";
  for (const auto& [step, folder] : partial) {
    if (latest && step <= latest->checkpoint.position().steps()) break;
    LogWarning(absl::StrCat(folder.string(), " is half written", remedy));
  }
  for (const std::string& problem : damage) LogWarning(problem + remedy);
  return latest;
}

absl::Status CheckpointStore::SetAsideAfter(int64_t steps) {
  GRADSUM_RETURN_IF_ERROR(RemoveLeftovers(folder_));
  GRADSUM_ASSIGN_OR_RETURN(const StepFolders finished, ListSteps(folder_, kFinished));
  if (finished.empty()) return absl::OkStatus();
  for (const auto& [step, folder] : finished) {
    if (step > steps) GRADSUM_RETURN_IF_ERROR(SetAside(folder));
  }
  // `best` may lead to a folder just set aside, or a crash may have come before the link was moved.
  const absl::StatusOr<Manifest> manifest = ReadManifest(StepFolder(folder_, steps));
  LinkBest(folder_, manifest.ok() ? manifest->checkpoint.position() : v1::Position());
  return Sync(folder_);
}

absl::StatusOr<fs::path> CheckpointStore::Write(
    const v1::Checkpoint& checkpoint, const UntrainedBytes& untrained, const ShardedState& sharded,
    const ChunkSource& source, const WriteOptions& options, SnapshotSource* snapshot) {
  fs::path folder = StepFolder(folder_, checkpoint.position().steps());
  Manifest manifest{.checkpoint = checkpoint, .from_snapshot = snapshot != nullptr};
  // The hashes may still be for the starting values. FindLatest works them out afresh.
  manifest.checkpoint.mutable_model()->clear_untrained_hashes();
  if (const absl::Status status = WriteFolder(folder_, std::move(manifest), untrained, sharded,
                                              source, snapshot, options.unchanged, frozen_);
      !status.ok()) {
    return absl::Status(
        absl::IsInvalidArgument(status) ? absl::StatusCode::kInternal : status.code(),
        absl::StrCat("cannot save ", folder.string(), ": ", status.message()));
  }
  LinkBest(folder_, checkpoint.position());
  if (options.keep > 0) Prune(checkpoint.position(), options.keep);
  return folder;
}

void CheckpointStore::Prune(const v1::Position& latest, int64_t keep) {
  const absl::StatusOr<StepFolders> folders = ListSteps(folder_, kFinished);
  if (!folders.ok()) return WarnIfFailed(folders.status(), "old checkpoints stay");
  const fs::path best = BestFolder(folder_, latest);
  int64_t to_keep = std::max<int64_t>(keep, 1);
  for (const auto& [step, folder] : *folders) {
    if (step > latest.steps() || to_keep-- > 0) continue;
    std::error_code absent;
    if (folder == best || fs::equivalent(folder, folder_ / kBestLink, absent) ||
        fs::is_symlink(folder, absent)) {
      continue;
    }
    WarnIfFailed(Remove(folder_, step), "an old checkpoint stays");
  }
}

}  // namespace gradsum
