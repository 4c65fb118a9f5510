#include <map>

#include <nlohmann/json.hpp>

#include "cli/status_report.h"
#include "server/metrics/job_state.h"

namespace gradsum {
namespace {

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

}  // namespace

std::string StatusAsJson(const v1::JobStatus& job) {
  Json step = ToJson(job.last_step());
  step["lr"] = job.last_step().lr();
  step["grad_norm"] = job.last_step().grad_norm();
  Json workers = Json::array();
  for (const v1::WorkerStatus& worker : job.workers()) workers.push_back(ToJson(worker));
  const bool planned = job.total_steps() > 0;
  const Json status = {
      {"task", job.task()},
      {"state", NameOf(job.state())},
      {"waiting_for", IfKnown(!job.waiting_for().empty(), job.waiting_for())},
      {"step", job.step()},
      {"total_steps", IfKnown(planned, job.total_steps())},
      {"epoch", IfKnown(planned, job.epoch())},
      {"total_epochs", IfKnown(planned, job.total_epochs())},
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

}  // namespace gradsum
