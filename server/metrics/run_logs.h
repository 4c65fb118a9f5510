#pragma once

#include <utility>

#include "server/metrics/event_files.h"
#include "server/metrics/metrics_log.h"

namespace gradsum {

// The files that get every record. Trouble with them is a warning, and never ends the job.
// Not thread-safe.
class RunLogs {
 public:
  RunLogs(MetricsLog metrics, EventFiles events)
      : metrics_(std::move(metrics)), events_(std::move(events)) {}

  void Append(const Record& record, absl::Time now);

  // Events are buffered, so call it every so often.
  void FlushEvents();
  // Also tries again to write any lines of metrics.jsonl that could not be.
  void FlushAll();

 private:
  MetricsLog metrics_;
  EventFiles events_;
  bool metrics_are_behind_ = false;
};

}  // namespace gradsum
