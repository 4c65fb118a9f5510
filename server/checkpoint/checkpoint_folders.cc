#include "server/checkpoint/checkpoint_folders.h"

#include <fcntl.h>

#include <cstdio>
#include <string>

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/strip.h>

#include "common/base/durable_file.h"
#include "common/base/log.h"
#include "common/base/status.h"

namespace gradsum {

namespace fs = std::filesystem;

fs::path StepFolder(const fs::path& root, int64_t step, absl::string_view suffix) {
  return root / absl::StrFormat("step-%08d%s", step, suffix);
}

absl::StatusOr<StepFolders> ListSteps(const fs::path& root, absl::string_view suffix) {
  StepFolders folders;
  std::error_code error;
  fs::directory_iterator entry(root, error);
  if (error == std::errc::no_such_file_or_directory) return folders;
  for (; !error && entry != fs::directory_iterator(); entry.increment(error)) {
    const std::string name = entry->path().filename();
    int64_t step = 0;
    std::error_code unreadable;
    if (absl::SimpleAtoi(absl::StripSuffix(absl::StripPrefix(name, "step-"), suffix), &step) &&
        step >= 0 && entry->path() == StepFolder(root, step, suffix) &&
        entry->is_directory(unreadable)) {
      folders[step] = entry->path();
    }
  }
  GRADSUM_RETURN_IF_ERROR(FolderStatus(error, "list", root));
  return folders;
}

absl::Status Rename(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  return FolderStatus(error, absl::StrCat("rename ", from.string(), " to"), to);
}

absl::Status SetAside(const fs::path& folder) {
  fs::path aside = folder.string() + ".damaged";
  std::error_code absent;
  for (int copy = 2; fs::exists(fs::symlink_status(aside, absent)); ++copy) {
    aside = absl::StrCat(folder.string(), ".", copy, ".damaged");
  }
  GRADSUM_RETURN_IF_ERROR(Rename(folder, aside));
  LogInfo(absl::StrCat("kept the damaged checkpoint as ", aside.string()));
  return absl::OkStatus();
}

absl::Status ReplaceWithPartial(const fs::path& root, int64_t step) {
  const fs::path folder = StepFolder(root, step);
  const fs::path partial = StepFolder(root, step, kPartial);
  fs::path older = partial;
  if (renameat2(AT_FDCWD, partial.c_str(), AT_FDCWD, folder.c_str(), RENAME_EXCHANGE) != 0) {
    older = StepFolder(root, step, kReplaced);
    GRADSUM_RETURN_IF_ERROR(Rename(folder, older));
    if (absl::Status status = Rename(partial, folder); !status.ok()) {
      Rename(older, folder).IgnoreError();
      return status;
    }
  }
  GRADSUM_RETURN_IF_ERROR(Sync(root));
  RemoveCheckpointFiles(older);
  std::error_code absent;
  std::error_code error;
  for (fs::directory_iterator entry(older, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const fs::path& file = entry->path();
    // A checkpoint's file that couldn't be removed must not replace the new one.
    const fs::path place = folder / file.filename();
    if (!fs::exists(place, absent)) Rename(file, place).IgnoreError();
  }
  fs::remove(older, absent);
  return absl::OkStatus();
}

absl::Status RestoreReplaced(const fs::path& root) {
  GRADSUM_ASSIGN_OR_RETURN(const StepFolders replaced, ListSteps(root, kReplaced));
  for (const auto& [step, older] : replaced) {
    const fs::path folder = StepFolder(root, step);
    std::error_code absent;
    // With no manifest, it is what a removal left.
    if (!fs::exists(folder, absent) && fs::exists(older / kManifestFile, absent)) {
      GRADSUM_RETURN_IF_ERROR(Rename(older, folder));
    }
  }
  return absl::OkStatus();
}

void RemoveCheckpointFiles(const fs::path& folder) {
  // What stays only takes up room, and the next write tries again.
  std::error_code ignored;
  if (fs::is_symlink(folder, ignored)) {
    fs::remove(folder, ignored);
    return;
  }
  for (const char* name : {kManifestFile, kModelFile, kOptimizerFile}) {
    // The temporary names are those of SafetensorsWriter and WriteDurably.
    for (const char* suffix : {"", ".tmp", ".partial"}) {
      fs::remove(folder / absl::StrCat(name, suffix), ignored);
    }
  }
  fs::remove(folder, ignored);
}

absl::Status RemoveLeftovers(const fs::path& root) {
  for (const char* suffix : {"", ".tmp"}) {
    std::error_code ignored;
    fs::remove(root / absl::StrCat(kPartialFrozenFile, suffix), ignored);
  }
  GRADSUM_RETURN_IF_ERROR(RestoreReplaced(root));
  for (const char* suffix : {kPartial, kPruned, kReplaced}) {
    GRADSUM_ASSIGN_OR_RETURN(const StepFolders leftovers, ListSteps(root, suffix));
    for (const auto& [step, folder] : leftovers) RemoveCheckpointFiles(folder);
  }
  return absl::OkStatus();
}

absl::Status FolderStatus(const std::error_code& error, absl::string_view verb,
                          const fs::path& path) {
  if (!error) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("cannot ", verb, " ", path.string(), ": ", error.message()));
}

}  // namespace gradsum
