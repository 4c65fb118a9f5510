#pragma once

#include <memory>

#include "server/metrics/event_files.h"
#include "server/metrics/metrics_log.h"

namespace gradsum {

// The files that get every record. They are written in the background, and trouble with them is a
// warning. Copies stand for the same files. Thread-safe.
class RunLogs {
 public:
  RunLogs(MetricsLog metrics, EventFiles events);

  void Append(Record record, absl::Time now) const;

  // Events are buffered, so call it every so often.
  void FlushEvents() const;
  // Waits a few seconds at most for all to be written. An error means that metrics.jsonl lacks
  // lines, which are kept for the next try.
  absl::Status FlushAll() const;

 private:
  struct Files;

  std::shared_ptr<Files> files_;
};

}  // namespace gradsum
