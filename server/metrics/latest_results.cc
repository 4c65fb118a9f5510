#include "server/metrics/latest_results.h"

namespace gradsum {
namespace {

v1::Result ToResult(const Record& record, absl::Time time) {
  v1::Result result;
  result.set_step(record.step);
  result.set_time(absl::ToDoubleSeconds(time - absl::UnixEpoch()));
  result.set_loss(record.loss);
  result.mutable_losses()->insert(record.losses.begin(), record.losses.end());
  result.mutable_metrics()->insert(record.metrics.begin(), record.metrics.end());
  result.set_lr(record.lr);
  result.set_grad_norm(record.grad_norm);
  return result;
}

}  // namespace

void LatestResults::Note(const Record& record, absl::Time now) {
  (record.evaluation ? evaluation_ : step_) = {record, now};
  if (record.evaluation) return;
  samples_ += record.samples;
  skipped_steps_ += record.skipped ? 1 : 0;
  bytes_sent_ += record.bytes_sent;
  seconds_.data += record.seconds.data;
  seconds_.compute += record.seconds.compute;
  seconds_.network += record.seconds.network;
  seconds_.wait += record.seconds.wait;
}

void LatestResults::AddTo(v1::JobStatus& status) const {
  if (step_.record.step > 0) *status.mutable_last_step() = ToResult(step_.record, step_.time);
  if (evaluation_.record.evaluation) {
    *status.mutable_last_evaluation() = ToResult(evaluation_.record, evaluation_.time);
  }
  v1::Totals& totals = *status.mutable_totals();
  totals.set_samples(samples_);
  totals.set_skipped_steps(skipped_steps_);
  totals.set_bytes_sent(bytes_sent_);
  totals.mutable_seconds()->insert({{"data", seconds_.data},
                                    {"compute", seconds_.compute},
                                    {"network", seconds_.network},
                                    {"wait", seconds_.wait}});
}

}  // namespace gradsum
