#pragma once

#include <filesystem>
#include <string>
#include <utility>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "common/base/unique_fd.h"
#include "server/metrics/record.h"

namespace gradsum {

// A line of metrics.jsonl, with its newline.
std::string ToJsonLine(const Record& record, absl::Time now);

// Writes metrics.jsonl. Not thread-safe.
class MetricsLog {
 public:
  // Goes on after `steps` steps, and the evaluation that follows them unless that is still due.
  // Any later lines are cut.
  static absl::StatusOr<MetricsLog> Open(const std::filesystem::path& path, int64_t steps = 0,
                                         bool evaluation_due = false);

  // The last step in the file at `path`, or 0.
  static int64_t LastStep(const std::filesystem::path& path);

  // The line is in the file, whole, when this returns OK. Otherwise, as on a full disk, it is kept
  // for the next Append or Flush.
  absl::Status Append(const Record& record, absl::Time now);
  absl::Status Flush();

 private:
  MetricsLog(std::filesystem::path path, UniqueFd file)
      : path_(std::move(path)), file_(std::move(file)) {}

  std::filesystem::path path_;
  UniqueFd file_;
  std::string unwritten_;
};

}  // namespace gradsum
