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
  // Starts an empty log.
  static absl::StatusOr<MetricsLog> Create(const std::filesystem::path& path);

  // The line is in the file, whole, when this returns.
  absl::Status Append(const Record& record, absl::Time now);

 private:
  explicit MetricsLog(const std::filesystem::path& path) : path_(path), file_(path) {}

  std::filesystem::path path_;
  std::ofstream file_;
};

}  // namespace gradsum
