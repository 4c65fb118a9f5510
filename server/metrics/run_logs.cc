#include "server/metrics/run_logs.h"

#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "common/base/log.h"

namespace gradsum {

void RunLogs::Append(const Record& record, absl::Time now) {
  const absl::Status status = metrics_.Append(record, now);
  if (!std::exchange(metrics_are_behind_, !status.ok()) && !status.ok()) {
    LogWarning(absl::StrCat(status.message(), ". Its lines are kept until it can be"));
  }
  events_.Add(ToJson(record, now));
}

void RunLogs::FlushEvents() {
  if (const absl::Status status = events_.Flush(); !status.ok()) {
    LogWarning(absl::StrCat(status.message(), ". TensorBoard's curves end here until a resume"));
  }
}

void RunLogs::FlushAll() {
  if (const absl::Status status = metrics_.Flush(); !status.ok()) LogWarning(status.message());
  FlushEvents();
}

}  // namespace gradsum
