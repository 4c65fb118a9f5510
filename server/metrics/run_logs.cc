#include "server/metrics/run_logs.h"

#include <utility>

#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "common/base/background_writer.h"
#include "common/base/log.h"

namespace gradsum {
namespace {

constexpr absl::Duration kPatience = absl::Seconds(10);

}  // namespace

// Used only on the background writer's thread.
struct RunLogs::Files {
  void FlushEvents() {
    if (const absl::Status status = events.Flush(); !status.ok()) {
      LogWarning(absl::StrCat(status.message(), ". TensorBoard's curves end here until a resume"));
    }
  }

  MetricsLog metrics;
  EventFiles events;
  bool metrics_are_behind = false;
};

RunLogs::RunLogs(MetricsLog metrics, EventFiles events)
    : files_(std::make_shared<Files>(Files{std::move(metrics), std::move(events)})) {}

void RunLogs::Append(Record record, absl::Time now) const {
  BackgroundWriter::ForFiles().Post([files = files_, record = std::move(record), now] {
    const absl::Status status = files->metrics.Append(record, now);
    if (!std::exchange(files->metrics_are_behind, !status.ok()) && !status.ok()) {
      LogWarning(absl::StrCat(status.message(), ". Its lines are kept until it can be"));
    }
    files->events.Add(ToJson(record, now));
  });
}

void RunLogs::FlushEvents() const {
  BackgroundWriter& writer = BackgroundWriter::ForFiles();
  if (writer.Await(absl::ZeroDuration())) writer.Post([files = files_] { files->FlushEvents(); });
}

absl::Status RunLogs::FlushAll() const {
  const auto status = std::make_shared<absl::Status>();
  BackgroundWriter::ForFiles().Post([files = files_, status] {
    *status = files->metrics.Flush();
    files->FlushEvents();
  });
  if (BackgroundWriter::ForFiles().Await(kPatience)) return *status;
  return absl::InternalError("a write to the run's logs or its trace doesn't return");
}

}  // namespace gradsum
