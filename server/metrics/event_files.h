#pragma once

#include <filesystem>
#include <fstream>
#include <string>

#include <absl/status/status.h>
#include <nlohmann/json_fwd.hpp>

namespace gradsum {

// Writes the lines of metrics.jsonl as TensorBoard's scalars, in the runs "train" and "eval".
// Not thread-safe.
class EventFiles {
 public:
  // Empties the files that an earlier EventFiles left in `folder`, but no others. The new files
  // have later names, so a running TensorBoard reads them and drops the curves that it had.
  explicit EventFiles(const std::filesystem::path& folder);

  void Add(const nlohmann::json& line);

  // Reports a failure, such as a full disk, only once. Nothing is written from then on.
  absl::Status Flush();

 private:
  void NoteFailure();

  std::filesystem::path folder_;
  std::ofstream train_;
  std::ofstream eval_;
  absl::Status failure_;
  bool failure_told_ = false;
};

}  // namespace gradsum
