#include "server/metrics/step_record.h"

#include <algorithm>
#include <iterator>

#include "common/base/status.h"
#include "common/protocol/tally.h"

namespace gradsum {
namespace {

StepSeconds MeanSeconds(const std::vector<const v1::Report*>& reports) {
  std::vector<v1::DeviceSeconds> devices;
  for (const v1::Report* report : reports) {
    std::ranges::copy(report->seconds(), std::back_inserter(devices));
  }
  const auto busy = [](const v1::DeviceSeconds& own) {
    return own.data() + own.compute() + own.network();
  };
  double slowest = 0;
  for (const v1::DeviceSeconds& own : devices) slowest = std::max(slowest, busy(own) + own.wait());
  StepSeconds mean;
  const auto count = static_cast<double>(devices.size());
  for (const v1::DeviceSeconds& own : devices) {
    // A device that is done early spends part of its wait on loading.
    const double spare = slowest - busy(own);
    const double loading = std::min(own.data_ahead(), spare);
    mean.data += (own.data() + loading) / count;
    mean.compute += own.compute() / count;
    mean.network += own.network() / count;
    mean.wait += (spare - loading) / count;
  }
  return mean;
}

}  // namespace

absl::StatusOr<Record> StepRecord(const std::vector<const v1::Report*>& reports) {
  v1::Report total;
  for (const v1::Report* report : reports) GRADSUM_RETURN_IF_ERROR(AddReport(total, *report));
  Record record = ToRecord(total);
  record.lr = total.lr_factor();
  record.loss_scale = total.loss_scale();
  record.exchanges = total.exchanges();
  record.seconds = MeanSeconds(reports);
  for (const v1::Report* report : reports) {
    if (report->samples() == 0) continue;
    ++record.workers;
    record.grad_norm += report->grad_norm() * static_cast<double>(report->samples()) /
                        static_cast<double>(total.samples());
  }
  return record;
}

}  // namespace gradsum
