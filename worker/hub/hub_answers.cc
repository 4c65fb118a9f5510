#include <utility>

#include "common/base/status.h"
#include "common/tensor/guard.h"
#include "worker/hub/hub.h"

namespace gradsum {

// Even a dropped attempt runs until every device has reported, so that all have made the same
// collective calls.
absl::StatusOr<std::optional<v1::Report>> Hub::Collect(Round& round, const v1::PushHeader& header) {
  bool dropped = false;
  while (!round.Finished()) {
    // Whatever follows a Drop belongs to a later attempt, and stays in the queue.
    while (!dropped && !orders_.empty() &&
           (orders_.front().has_exchange() || orders_.front().has_drop())) {
      v1::DeviceOrder answer;
      dropped = orders_.front().has_drop();
      if (dropped) {
        answer.mutable_drop();
      } else {
        *answer.mutable_exchange() = std::move(*orders_.front().mutable_exchange());
      }
      orders_.pop_front();
      Answer(round, answer);
    }

    GRADSUM_ASSIGN_OR_RETURN(std::optional<FromDevice> from, Pump());
    if (!from) continue;
    if (from->event.has_wanted_rows() || from->event.has_row_block()) {
      GRADSUM_RETURN_IF_ERROR(BlameTaskFor(ServeRows(*from, header)));
      continue;
    }
    if (from->event.has_piece()) {
      v1::WorkRequest request;
      *request.mutable_piece() = std::move(*from->event.mutable_piece());
      if (!dropped) coordinator_->Write(request);
      v1::DeviceOrder taken;
      taken.mutable_rows();
      team_.Send(from->rank, taken);
      continue;
    }
    if (from->event.has_report()) round.Add(from->rank, from->event.report());
    if (from->event.has_redo()) {
      round.Add(from->rank, v1::Report());
      v1::WorkRequest request;
      *request.mutable_redo() = from->event.redo();
      request.mutable_redo()->set_attempt(round.attempt());
      request.mutable_redo()->set_device(from->rank);
      coordinator_->Write(request);
      v1::DeviceOrder drop;
      drop.mutable_drop();
      if (!std::exchange(dropped, true)) Answer(round, drop);
    }
    if (!dropped) GRADSUM_RETURN_IF_ERROR(BlameTaskFor(PassOn(*from, round, header)));
  }
  if (dropped) return std::nullopt;
  absl::StatusOr<v1::Report> total = round.TotalReport();
  GRADSUM_RETURN_IF_ERROR(BlameTaskFor(total.status()));
  return *std::move(total);
}

absl::Status Hub::BlameTaskFor(absl::Status status) {
  if (absl::IsInvalidArgument(status)) task_failed_ = true;
  return status;
}

absl::Status Hub::ServeRows(FromDevice& from, const v1::PushHeader& header) {
  v1::DeviceOrder answer;
  v1::Rows& rows = *answer.mutable_rows();
  if (from.event.has_row_block()) {
    GRADSUM_RETURN_IF_ERROR(
        rows_->Upload(header.attempt(), std::move(*from.event.mutable_row_block())));
  } else {
    GRADSUM_ASSIGN_OR_RETURN(rows, rows_->Fetch(header.base(), from.event.wanted_rows()));
  }
  team_.Send(from.rank, answer);
  return absl::OkStatus();
}

absl::Status Hub::PassOn(FromDevice& from, Round& round, const v1::PushHeader& header) {
  v1::DeviceEvent& event = from.event;
  v1::WorkRequest request;
  if (event.has_bucket()) {
    if (const auto bucket = round.Add(event.bucket())) return PassOn(*bucket, header);
  } else if (event.has_row_gradients()) {
    round.Add(from.rank, std::move(*event.mutable_row_gradients()));
  } else if (event.has_progress()) {
    *request.mutable_progress() = event.progress();
  } else if (event.has_predictions()) {
    *request.mutable_predictions() = std::move(*event.mutable_predictions());
  } else if (event.has_report() || event.has_done()) {
    // Either says that the device has made its last exchange.
    if (from.rank < round.busy()) return round.exchanges().Finish();
  } else {
    GRADSUM_ASSIGN_OR_RETURN(auto sum, round.exchanges().Add(from.rank, event.exchange()));
    if (!sum) return absl::OkStatus();
    if (header.shares() > 1) {
      *request.mutable_exchange() = *std::move(sum);
    } else {
      v1::DeviceOrder answer;
      *answer.mutable_exchange() = *std::move(sum);
      Answer(round, answer);
    }
  }
  if (request.kind_case() != v1::WorkRequest::KIND_NOT_SET) coordinator_->Write(request);
  return absl::OkStatus();
}

absl::Status Hub::PassOn(const v1::BucketReady& bucket, const v1::PushHeader& header) {
  if (local_ && header.base() != 0) return Guard([&] { local_->Take(bucket); });
  if (local_) GRADSUM_RETURN_IF_ERROR(Guard([&] { local_->PassOn(bucket); }));
  transfers_->Push(header, bucket);
  return absl::OkStatus();
}

void Hub::Answer(const Round& round, const v1::DeviceOrder& answer) {
  for (int rank = round.busy() - 1; rank >= 0; --rank) team_.Send(rank, answer);
}

}  // namespace gradsum
