#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>
#include <nlohmann/json_fwd.hpp>

#include "common/base/unique_fd.h"
#include "server/metrics/record.h"

namespace gradsum {

// A record's line of metrics.jsonl: as JSON, and as text with a newline.
nlohmann::ordered_json ToJson(const Record& record, absl::Time now);
std::string ToJsonLine(const Record& record, absl::Time now);
// The same without what depends on the machine, for a task to read and a checkpoint to keep.
std::string ToTimelessJson(const Record& record);

// Writes metrics.jsonl. Not thread-safe.
class MetricsLog {
 public:
  struct Cut {
    int64_t kept_bytes = 0;
    // The last step in the whole file, or 0.
    int64_t last_step = 0;
    // How many steps the file has from the first on, with none missing.
    int64_t unbroken_steps = 0;
  };

  // Finds the place in the file after step number `steps` and, unless `evaluation_due`, after that
  // step's evaluation. Calls `visit` with each line up to there.
  static Cut FindCut(const std::filesystem::path& path, int64_t steps, bool evaluation_due,
                     const std::function<void(const nlohmann::json&)>& visit);

  // Adds those of `lines`, which are consecutive, that come after the file's last whole record.
  static absl::Status Complete(const std::filesystem::path& path,
                               const std::vector<std::string>& lines);

  // 0 if the file has no steps.
  static int64_t LastStep(const std::filesystem::path& path);

  // Goes on after the file's first `kept_bytes`, and cuts the rest.
  static absl::StatusOr<MetricsLog> Open(const std::filesystem::path& path, int64_t kept_bytes = 0);

  // The line is in the file, whole, when this returns OK. Otherwise, as on a full disk, it is kept
  // for the next Append or Flush.
  absl::Status Append(const Record& record, absl::Time now);
  absl::Status Flush();

 private:
  MetricsLog(std::filesystem::path path, UniqueFd file)
      : path_(std::move(path)), file_(std::move(file)) {}

  void RestoreIfDeleted();

  std::filesystem::path path_;
  UniqueFd file_;
  std::string unwritten_;
};

}  // namespace gradsum
