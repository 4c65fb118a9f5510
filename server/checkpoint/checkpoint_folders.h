#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <system_error>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

// The names in a run's `checkpoints` folder, which is `root` here. Any other name is the user's.

namespace gradsum {

inline constexpr char kModelFile[] = "model.safetensors";
inline constexpr char kOptimizerFile[] = "optimizer.safetensors";
inline constexpr char kManifestFile[] = "manifest.json";
inline constexpr char kPartialFrozenFile[] = "frozen.partial";
inline constexpr std::array<const char*, 2> kTensorFiles = {kModelFile, kOptimizerFile};

// What follows "step-00000500" in the name of a folder that is finished, being written, being
// removed or being replaced.
inline constexpr char kFinished[] = "";
inline constexpr char kPartial[] = ".partial";
inline constexpr char kPruned[] = ".pruned";
inline constexpr char kReplaced[] = ".replaced";

std::filesystem::path StepFolder(const std::filesystem::path& root, int64_t step,
                                 absl::string_view suffix = kFinished);

// By step, latest first.
using StepFolders = std::map<int64_t, std::filesystem::path, std::greater<>>;

// The folders with this suffix. A root that doesn't exist has none.
absl::StatusOr<StepFolders> ListSteps(const std::filesystem::path& root, absl::string_view suffix);

// Durable once the folder above `to` is synced.
absl::Status Rename(const std::filesystem::path& from, const std::filesystem::path& to);

// Gives a finished folder an unused name that ends in ".damaged", and says so.
absl::Status SetAside(const std::filesystem::path& folder);

// Puts the step's partial folder in the place of its finished one, durably, and moves the user's
// own files over. A file system that can't exchange two names needs two renames, so a crash may
// leave the older folder as kReplaced.
absl::Status ReplaceWithPartial(const std::filesystem::path& root, int64_t step);

// Gives a kReplaced folder its name back if nothing took its place.
absl::Status RestoreReplaced(const std::filesystem::path& root);

// Removes a checkpoint's files, and then the folder unless the user has put more into it. Of a
// symbolic link, removes only the link.
void RemoveCheckpointFiles(const std::filesystem::path& folder);

// Removes what an interrupted write or pruning left.
absl::Status RemoveLeftovers(const std::filesystem::path& root);

// kInternal if there is an error: "cannot VERB PATH: REASON".
absl::Status FolderStatus(const std::error_code& error, absl::string_view verb,
                          const std::filesystem::path& path);

}  // namespace gradsum
