#include "server/prometheus/metrics_endpoint.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>

#include "server/metrics/job_state.h"

namespace gradsum {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

class Families {
 public:
  // A counter if `name` ends in _total, and otherwise a gauge.
  template <typename Number>
  void Add(const std::string& name, const char* help, Number value, Labels labels = {}) {
    const std::string full_name = "gradsum_" + name;
    auto family = std::ranges::find(families_, full_name, &prometheus::MetricFamily::name);
    if (family == families_.end()) {
      using prometheus::MetricType;
      const MetricType type = name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge;
      family = families_.insert(family, {full_name, help, type});
    }
    prometheus::ClientMetric& series = family->metric.emplace_back();
    series.label = std::move(labels);
    series.counter.value = series.gauge.value = static_cast<double>(value);
  }

  std::vector<prometheus::MetricFamily> Take() { return std::move(families_); }

 private:
  std::vector<prometheus::MetricFamily> families_;
};

void AddPosition(Families& to, const v1::JobStatus& job) {
  for (int number = 1; number <= v1::JobStatus::State_MAX; ++number) {
    const auto state = static_cast<v1::JobStatus::State>(number);
    to.Add("state", "1 for the state that the job is in", state == job.state(),
           {{"state", NameOf(state)}});
  }
  to.Add("step", "Steps taken. It goes back at a rollback", job.step());
  to.Add("checkpoint_step", "The step that a restart would resume from", job.checkpoint_step());
  to.Add("rollbacks_total", "Returns to a checkpoint after losing a shard", job.rollbacks());
  if (job.total_steps() > 0) {
    to.Add("planned_steps", "Steps in the whole job", job.total_steps());
    to.Add("epoch", "The epoch of the last step, from 1", job.epoch());
  }
  if (job.has_seconds_left()) {
    to.Add("time_left_seconds", "At the current pace", job.seconds_left());
  }
}

void AddResult(Families& to, const char* split, const v1::Result& result) {
  if (!result.losses().empty()) {
    to.Add("loss", "The weighted sum of the losses", result.loss(), {{"split", split}});
  }
  for (const auto& [name, value] : result.losses()) {
    to.Add("loss_term", "One loss, unweighted", value, {{"split", split}, {"name", name}});
  }
  for (const auto& [name, value] : result.metrics()) {
    to.Add("metric", "One of the task's metrics", value, {{"split", split}, {"name", name}});
  }
}

void AddResults(Families& to, const v1::JobStatus& job) {
  if (job.has_last_step()) {
    const v1::Result& step = job.last_step();
    AddResult(to, "train", step);
    to.Add("learning_rate", "Of parameters in no group", step.lr());
    to.Add("gradient_norm", "Before clipping", step.grad_norm());
    to.Add("last_step_timestamp_seconds", "When the last step committed", step.time());
  }
  if (job.has_last_evaluation()) AddResult(to, "eval", job.last_evaluation());
  const v1::Totals& totals = job.totals();
  to.Add("samples_total", "Samples trained on", totals.samples());
  to.Add("skipped_steps_total", "Steps that were not finite", totals.skipped_steps());
  to.Add("sent_bytes_total", "Gradients and weights over the network", totals.bytes_sent());
  for (const auto& [part, seconds] : totals.seconds()) {
    to.Add("step_seconds_total", "Where the steps' time went", seconds, {{"part", part}});
  }
}

void AddMembers(Families& to, const v1::JobStatus& job) {
  to.Add("shards", "Shards that are in the job", job.shards());
  to.Add("workers", "Workers that can take a share",
         std::ranges::count_if(job.workers(), &v1::WorkerStatus::ready));
  for (const v1::WorkerStatus& worker : job.workers()) {
    for (const v1::DeviceStatus& device : worker.devices()) {
      const Labels labels = {{"worker", absl::StrCat(worker.number())},
                             {"host", worker.host()},
                             {"device", device.name()}};
      to.Add("device_share_samples", "Its samples in the last step", device.samples(), labels);
      if (device.samples_per_second() > 0) {
        to.Add("device_samples_per_second", "Its speed while it loads and computes",
               device.samples_per_second(), labels);
      }
      if (const v1::DeviceMemory& memory = device.memory(); memory.total_bytes() > 0) {
        to.Add("device_memory_used_bytes", "Of a GPU, by all processes. Of a CPU, by its own",
               memory.used_bytes(), labels);
        to.Add("device_memory_size_bytes", "The GPU's or the host's", memory.total_bytes(), labels);
      }
    }
  }
}

class StatusSource final : public prometheus::Collectable {
 public:
  explicit StatusSource(std::function<v1::JobStatus()> status) : status_(std::move(status)) {}

  // The series that docs/watching.md lists. A series with no value yet is left out.
  std::vector<prometheus::MetricFamily> Collect() const override {
    const v1::JobStatus job = status_();
    Families families;
    AddPosition(families, job);
    AddResults(families, job);
    AddMembers(families, job);
    return families.Take();
  }

 private:
  const std::function<v1::JobStatus()> status_;
};

}  // namespace

MetricsEndpoint::MetricsEndpoint() = default;
MetricsEndpoint::~MetricsEndpoint() = default;

absl::StatusOr<std::unique_ptr<MetricsEndpoint>> MetricsEndpoint::Start(
    const Address& address, std::function<v1::JobStatus()> status) {
  std::unique_ptr<MetricsEndpoint> endpoint(new MetricsEndpoint);
  // A connection holds a thread. By default two silent ones would keep scrapes out for 30 s.
  const std::vector<std::string> options = {
      "listening_ports", address.ToString(), "num_threads", "16", "request_timeout_ms", "3000"};
  try {
    endpoint->exposer_ = std::make_unique<prometheus::Exposer>(options);
  } catch (const std::runtime_error&) {
    return absl::UnavailableError(
        absl::StrCat("can't listen on ", address.ToString(), ": the port is in use, or the ",
                     "address is not an IPv4 one of this host's; choose another --metrics-listen"));
  }
  endpoint->address_ = {address.host, endpoint->exposer_->GetListeningPorts().at(0)};
  endpoint->source_ = std::make_shared<StatusSource>(std::move(status));
  endpoint->exposer_->RegisterCollectable(endpoint->source_);
  return endpoint;
}

}  // namespace gradsum
