#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "common/base/checksum.h"
#include "gradsum/v1/checkpoint.pb.h"

namespace gradsum {

struct Manifest {
  v1::Checkpoint checkpoint;
  // By name, for each of kTensorFiles.
  std::map<std::string, FileSummary> files;
  // The summary of the FrozenFile that the checkpoint depends on, if any.
  std::optional<FileSummary> frozen;
  // The tensors came from a worker, where a hook can change them without a step.
  bool from_snapshot = false;
};

// Adds or replaces the manifest of the checkpoint in `folder`, atomically and durably.
absl::Status WriteManifest(const std::filesystem::path& folder, const Manifest& manifest);

// kDataLoss if the manifest is damaged. kInvalidArgument if it is whole, but from a newer release.
absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& folder);

// Empty if the checkpoint in `folder` depends on no frozen file.
std::filesystem::path FrozenPath(const std::filesystem::path& folder, const Manifest& manifest);

// kDataLoss unless the tensor files are as the manifest describes them.
absl::Status VerifyFiles(const std::filesystem::path& folder, const Manifest& manifest);

}  // namespace gradsum
