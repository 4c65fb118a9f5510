#include "worker/agent/computation.h"

#include "common/base/status.h"
#include "common/protocol/tally.h"

namespace gradsum {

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
  // Either says that the device has made its last exchange.
  if ((event.has_report() || event.has_done()) && rank < options_.busy) return exchanges_.Finish();
  if (event.has_progress()) *request.mutable_progress() = event.progress();
  if (event.has_predictions()) {
    *request.mutable_predictions() = std::move(*event.mutable_predictions());
  }
  if (event.has_exchange()) {
    GRADSUM_ASSIGN_OR_RETURN(auto sum, exchanges_.Add(rank, event.exchange()));
    if (sum && options_.shared) {
      *request.mutable_exchange() = *std::move(sum);
    } else if (sum) {
      OnSum(*std::move(sum));
    }
  }
  if (request.kind_case() != v1::WorkRequest::KIND_NOT_SET) io_.ToCoordinator(std::move(request));
  return absl::OkStatus();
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

void Computation::OnSum(v1::Exchange sum) {
  v1::DeviceOrder order;
  *order.mutable_exchange() = std::move(sum);
  ToBusyDevices(order);
}

void Computation::Drop() {
  v1::DeviceOrder order;
  order.mutable_drop();
  if (!std::exchange(dropped_, true)) ToBusyDevices(order);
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
