#include <algorithm>
#include <iostream>
#include <map>
#include <memory>
#include <vector>

#include <CLI/CLI.hpp>
#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/flags/security_flags.h"
#include "common/rpc/control_stream.h"
#include "server/metrics/job_state.h"
#include "server/metrics/number_formats.h"

namespace gradsum {
namespace {

constexpr int64_t kDefaultTimeoutSeconds = 5;

struct StatusFlags {
  std::optional<std::string> server;
  bool json = false;
  std::optional<int64_t> connect_timeout;
  Credentials::Options security;
};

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
  rows.push_back({"step", OutOf(job.step(), job.total_steps())});
  if (job.epoch() > 0) {
    absl::StrAppend(&rows.back()[1], ", epoch ", OutOf(job.epoch(), job.total_epochs()));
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

std::string StatusAsText(const v1::JobStatus& job) {
  const std::string head = Aligned(AboutTheJob(job));
  return job.workers().empty() ? head : absl::StrCat(head, "\n", Aligned(AboutTheDevices(job)));
}

// Protobuf's own JSON would quote every 64-bit number and NaN, unlike metrics.jsonl.
using Json = nlohmann::ordered_json;

Json IfKnown(bool known, const Json& value) { return known ? value : Json(); }

Json ToJson(const v1::Result& result) {
  using Sorted = std::map<std::string, double>;
  return {{"step", result.step()},
          {"time", result.time()},
          {"loss", IfKnown(!result.losses().empty(), result.loss())},
          {"losses", Sorted(result.losses().begin(), result.losses().end())},
          {"metrics", Sorted(result.metrics().begin(), result.metrics().end())}};
}

Json ToJson(const v1::WorkerStatus& worker) {
  Json devices = Json::array();
  for (const v1::DeviceStatus& device : worker.devices()) {
    const v1::DeviceMemory& memory = device.memory();
    const double speed = device.samples_per_second();
    devices.push_back(
        {{"name", device.name()},
         {"samples", device.samples()},
         {"samples_per_second", IfKnown(speed > 0, speed)},
         {"memory_used_bytes", IfKnown(memory.total_bytes() > 0, memory.used_bytes())},
         {"memory_total_bytes", IfKnown(memory.total_bytes() > 0, memory.total_bytes())}});
  }
  return {{"number", worker.number()},
          {"host", worker.host()},
          {"ready", worker.ready()},
          {"devices", devices}};
}

std::string StatusAsJson(const v1::JobStatus& job) {
  Json step = ToJson(job.last_step());
  step["lr"] = job.last_step().lr();
  step["grad_norm"] = job.last_step().grad_norm();
  Json workers = Json::array();
  for (const v1::WorkerStatus& worker : job.workers()) workers.push_back(ToJson(worker));
  const Json status = {
      {"task", job.task()},
      {"state", NameOf(job.state())},
      {"waiting_for", IfKnown(!job.waiting_for().empty(), job.waiting_for())},
      {"step", job.step()},
      {"total_steps", IfKnown(job.total_steps() > 0, job.total_steps())},
      {"epoch", IfKnown(job.epoch() > 0, job.epoch())},
      {"total_epochs", IfKnown(job.total_epochs() > 0, job.total_epochs())},
      {"loss", IfKnown(job.has_last_step(), job.last_step().loss())},
      {"samples_per_second", IfKnown(job.has_samples_per_second(), job.samples_per_second())},
      {"seconds_left", IfKnown(job.has_seconds_left(), job.seconds_left())},
      {"last_step", IfKnown(job.has_last_step(), step)},
      {"last_evaluation", IfKnown(job.has_last_evaluation(), ToJson(job.last_evaluation()))},
      {"checkpoint_step", job.checkpoint_step()},
      {"rollbacks", job.rollbacks()},
      {"shards", job.shards()},
      {"shards_needed", job.shards_needed()},
      {"workers", workers}};
  return status.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) +
         '\n';
}

absl::Status PrintStatus(const StatusFlags& flags) {
  if (!flags.server) return BadInput("--server HOST:PORT is required; see --help");
  GRADSUM_ASSIGN_OR_RETURN(const Address server, ParsePeerFlag("--server", *flags.server));
  GRADSUM_ASSIGN_OR_RETURN(const Credentials credentials, Credentials::Load(flags.security));
  const absl::Duration timeout =
      absl::Seconds(flags.connect_timeout.value_or(kDefaultTimeoutSeconds));
  GRADSUM_ASSIGN_OR_RETURN(const CoordinatorContact contact,
                           DialCoordinator(server, credentials, timeout));
  GRADSUM_ASSIGN_OR_RETURN(const v1::JobStatus job, AskForStatus(contact));
  std::cout << (flags.json ? StatusAsJson(job) : StatusAsText(job));
  return absl::OkStatus();
}

}  // namespace

Action DefineStatusCommand(CLI::App& app) {
  app.description("Shows how far a running job is, and what each of its devices does.");
  auto flags = std::make_shared<StatusFlags>();
  app.add_option("--server", flags->server, "The job's server (required)")->type_name("HOST:PORT");
  app.add_flag("--json", flags->json, "Print one JSON object");
  AddConnectTimeout(app, flags->connect_timeout)
      ->description(
          absl::StrCat("How long to wait for the server. Default: ", kDefaultTimeoutSeconds));
  AddSecurityFlags(app, flags->security, /*listens=*/false);
  return [flags] { return PrintStatus(*flags); };
}

}  // namespace gradsum
