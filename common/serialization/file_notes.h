#pragma once

#include <filesystem>
#include <map>
#include <string>

// What gradsum notes in the __metadata__ of the safetensors files that it writes.

namespace gradsum {

using FileNotes = std::map<std::string, std::string>;

// See ContentChecksum.
inline constexpr char kChecksumNote[] = "gradsum.checksum";
// In a run's final model: the steps that it has had.
inline constexpr char kStepsNote[] = "gradsum.steps";
// In a checkpoint's model: the name of the file that has the rest of the tensors.
inline constexpr char kFrozenNote[] = "gradsum.frozen";

// The frozen file is in the run's `checkpoints`, unless the user has put it into `checkpoint`.
inline std::filesystem::path FindFrozenFile(const std::filesystem::path& checkpoint,
                                            const std::filesystem::path& name) {
  std::error_code absent;
  for (const std::filesystem::path& folder : {checkpoint, checkpoint / ".."}) {
    if (exists(folder / name.filename(), absent)) return folder / name.filename();
  }
  // The checkpoint's folder may be a link to another disk.
  return checkpoint.parent_path() / name.filename();
}

}  // namespace gradsum
