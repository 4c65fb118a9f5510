#pragma once

#include <filesystem>
#include <fstream>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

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

  // The line is in the file, whole, when this returns.
  absl::Status Append(const Record& record, absl::Time now);

 private:
  explicit MetricsLog(const std::filesystem::path& path)
      : path_(path), file_(path, std::ios::app) {}

  std::filesystem::path path_;
  std::ofstream file_;
};

}  // namespace gradsum
