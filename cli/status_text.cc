#include <algorithm>
#include <map>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "cli/status_report.h"
#include "common/base/log.h"
#include "common/base/text.h"
#include "server/metrics/job_state.h"
#include "server/metrics/number_formats.h"

namespace gradsum {
namespace {

using Rows = std::vector<std::vector<std::string>>;

// Every row has as many cells as the first.
std::string Aligned(const Rows& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      absl::StrAppend(&text, row[i], std::string(widths[i] - row[i].size() + 2, ' '));
    }
    absl::StripTrailingAsciiWhitespace(&text);
    text += '\n';
  }
  return text;
}

std::string Figures(const v1::Result& result) {
  std::string text =
      result.losses().empty() ? "no loss" : absl::StrCat("loss ", FormatValue(result.loss()));
  for (const auto& [name, value] :
       std::map<std::string, double>(result.metrics().begin(), result.metrics().end())) {
    absl::StrAppend(&text, "  ", Printable(name), " ", FormatValue(value));
  }
  return text;
}

Rows AboutTheJob(const v1::JobStatus& job) {
  Rows rows = {{"task", Printable(job.task())}, {"state", NameOf(job.state())}};
  if (!job.waiting_for().empty()) rows.push_back({"waiting for", Printable(job.waiting_for())});
  rows.push_back({"step", absl::StrCat(job.step())});
  if (job.total_steps() > 0) {
    absl::StrAppend(&rows.back()[1], "/", job.total_steps(), ", epoch ", job.epoch(), "/",
                    job.total_epochs());
  }
  if (job.has_seconds_left()) {
    rows.push_back(
        {"time left", absl::StrCat(FormatClock(absl::Seconds(job.seconds_left())), " at ",
                                   FormatRate(job.samples_per_second()), " samples/s")});
  }
  if (job.has_last_step()) rows.push_back({"train", Figures(job.last_step())});
  if (job.has_last_evaluation()) {
    const v1::Result& result = job.last_evaluation();
    rows.push_back({"eval", absl::StrCat(Figures(result), "  (step ", result.step(), ")")});
  }
  rows.push_back({"checkpoint", job.checkpoint_step() > 0
                                    ? absl::StrCat("step ", job.checkpoint_step())
                                    : "none"});
  if (job.state() >= v1::JobStatus::STATE_FINISHED) return rows;
  rows.push_back({"shards", absl::StrCat(job.shards(), "/", job.shards_needed())});
  if (job.rollbacks() > 0) {
    absl::StrAppend(&rows.back()[1], ", ", Counted(job.rollbacks(), "rollback"));
  }
  return rows;
}

std::string Memory(const v1::DeviceMemory& memory) {
  constexpr double kGibibyte = 1 << 30;
  if (memory.total_bytes() == 0) return "-";
  return absl::StrFormat("%.1f/%.1f GiB", static_cast<double>(memory.used_bytes()) / kGibibyte,
                         static_cast<double>(memory.total_bytes()) / kGibibyte);
}

Rows AboutTheDevices(const v1::JobStatus& job) {
  double batch = 0;
  for (const v1::WorkerStatus& worker : job.workers()) {
    for (const v1::DeviceStatus& device : worker.devices()) {
      batch += static_cast<double>(device.samples());
    }
  }
  Rows rows = {{"WORKER", "HOST", "DEVICE", "SHARE", "SAMPLES/S", "MEMORY"}};
  for (const v1::WorkerStatus& worker : job.workers()) {
    for (const v1::DeviceStatus& device : worker.devices()) {
      const double part = static_cast<double>(device.samples()) / std::max(batch, 1.0);
      const double speed = device.samples_per_second();
      rows.push_back({absl::StrCat(worker.number()), Printable(worker.host()),
                      Printable(device.name()),
                      worker.ready() ? absl::StrFormat("%d (%.0f%%)", device.samples(), 100 * part)
                                     : "loading",
                      speed > 0 ? FormatRate(speed) : "-", Memory(device.memory())});
    }
  }
  return rows;
}

}  // namespace

std::string StatusAsText(const v1::JobStatus& job) {
  const std::string head = Aligned(AboutTheJob(job));
  return job.workers().empty() ? head : absl::StrCat(head, "\n", Aligned(AboutTheDevices(job)));
}

}  // namespace gradsum
