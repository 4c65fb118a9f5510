#include "server/prometheus/metrics_endpoint.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>

#include "server/prometheus/families.h"

namespace gradsum {
namespace {

class StatusSource final : public prometheus::Collectable {
 public:
  explicit StatusSource(std::function<v1::JobStatus()> status) : status_(std::move(status)) {}

  std::vector<prometheus::MetricFamily> Collect() const override { return ToFamilies(status_()); }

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
