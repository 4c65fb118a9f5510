#include "worker/agent/computation.h"

#include "common/base/status.h"
#include "common/protocol/tally.h"

namespace gradsum {

Computation::Computation(WorkerIo& io, Options options)
    : io_(io), options_(std::move(options)), exchanges_(options_.busy) {
  io_.AllowExchanges(true);
}

absl::Status Computation::OnDevice(int rank, v1::DeviceEvent event) {
  v1::WorkRequest request;
  if (event.has_report() || event.has_redo()) reports_[rank] = event.report();
  if (event.has_redo()) {
    *request.mutable_redo() = event.redo();
    request.mutable_redo()->set_attempt(options_.attempt);
    request.mutable_redo()->set_device(rank);
    io_.ToCoordinator(std::exchange(request, {}));
    Drop();
  }
  if (event.has_piece()) {
    *request.mutable_piece() = std::move(*event.mutable_piece());
    if (!dropped_) io_.ToCoordinator(std::move(request));
    // The device sends no more until it hears that this piece is taken.
    v1::DeviceOrder taken;
    taken.mutable_rows();
    io_.ToDevice(rank, taken);
    return absl::OkStatus();
  }
  if (dropped_) return absl::OkStatus();

  if (event.has_bucket()) OnBucket(event.bucket());
  if (event.has_row_gradients()) row_gradients_[rank] = std::move(*event.mutable_row_gradients());
  if (event.has_report() && rank < options_.busy) {
    return exchanges_.Finish(rank, event.report().exchanges());
  }
  if (event.has_wait() && rank < options_.busy) return OnWait(rank, event.wait());
  if (event.has_progress()) *request.mutable_progress() = event.progress();
  if (event.has_predictions()) {
    *request.mutable_predictions() = std::move(*event.mutable_predictions());
  }
  if (event.has_counts()) {
    GRADSUM_ASSIGN_OR_RETURN(auto sum, exchanges_.Add(rank, event.counts()));
    if (sum && options_.shared) {
      *request.mutable_counts() = *std::move(sum);
    } else if (sum) {
      OnCounts(*std::move(sum));
    }
  }
  if (request.kind_case() != v1::WorkRequest::KIND_NOT_SET) io_.ToCoordinator(std::move(request));
  return absl::OkStatus();
}

absl::Status Computation::OnWait(int rank, v1::Wait wait) {
  const bool begins_wait_for_workers = wait.kind() == v1::Wait::KIND_FOR_WORKERS;
  if (rank == 0 &&
      (std::exchange(waits_for_workers_, begins_wait_for_workers) || begins_wait_for_workers)) {
    v1::WorkRequest request;
    *request.mutable_wait() = std::move(wait);
    io_.ToCoordinator(std::move(request));
    return absl::OkStatus();
  }
  return exchanges_.Note(rank, wait);
}

void Computation::OnBucket(const v1::BucketReady& bucket) {
  OpenBucket& open = buckets_.try_emplace(bucket.bucket(), OpenBucket{bucket}).first->second;
  for (size_t i = 0; i < bucket.used().size(); ++i) {
    (*open.joined.mutable_used())[i] |= bucket.used()[i];
  }
  if (++open.devices < options_.devices) return;
  options_.on_bucket(open.joined);
  buckets_.erase(bucket.bucket());
}

void Computation::OnCounts(v1::Counts sum) {
  v1::DeviceOrder order;
  *order.mutable_counts() = std::move(sum);
  ToBusyDevices(order);
}

void Computation::Drop() {
  v1::DeviceOrder order;
  order.mutable_drop();
  if (std::exchange(dropped_, true)) return;
  io_.AllowExchanges(false);
  ToBusyDevices(order);
}

void Computation::ToBusyDevices(const v1::DeviceOrder& order) {
  for (int rank = options_.busy - 1; rank >= 0; --rank) io_.ToDevice(rank, order);
}

v1::RowGradients Computation::TakeRowGradients() {
  v1::RowGradients all;
  for (auto& [device, own] : row_gradients_) {
    for (v1::Rows& rows : *own.mutable_tables()) *all.add_tables() = std::move(rows);
  }
  return all;
}

absl::StatusOr<v1::Report> Computation::TotalReport() const {
  v1::Report total;
  for (const auto& [device, share] : reports_) GRADSUM_RETURN_IF_ERROR(AddReport(total, share));
  total.set_attempt(options_.attempt);
  total.clear_seconds();
  total.clear_memory();
  for (const auto& [device, share] : reports_) {
    total.mutable_seconds()->MergeFrom(share.seconds());
    total.mutable_memory()->MergeFrom(share.memory());
  }
  return total;
}

}  // namespace gradsum
