#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/step/shares.h"
#include "worker/hub/hub.h"

namespace gradsum {

absl::Status Hub::Upload(uint64_t attempt) {
  v1::DeviceOrder order;
  order.mutable_upload();
  team_.SendToAll(order);
  v1::PushHeader header;
  header.set_attempt(attempt);
  header.set_shares(1);
  return Collect(Round(attempt, team_.size(), /*busy=*/0), header);
}

absl::Status Hub::Work(const v1::Assignment& assignment) {
  // A new assignment means that the last attempt was committed or dropped.
  transfers_->AbandonPushes();
  const bool load_weights = loaded_ != assignment.base();
  if (load_weights) {
    GRADSUM_ASSIGN_OR_RETURN(const bool staged, Stage(assignment.base()));
    // The shards have moved on, so this attempt was dropped long ago.
    if (!staged) return absl::OkStatus();
    loaded_ = assignment.base();
  }

  const auto busy = static_cast<int>(std::min<int64_t>(team_.size(), SizeOf(assignment.range())));
  v1::DeviceOrder order;
  v1::DeviceWork& work = *order.mutable_work();
  work.set_load_weights(load_weights);
  work.set_alone(assignment.shares() == 1 && busy == 1);
  v1::Assignment& share = *work.mutable_assignment() = assignment;
  // The first device goes last, so that its threads don't take the core from this one early.
  for (int rank = team_.size() - 1; rank >= 0; --rank) {
    *share.mutable_range() = ShareOf(assignment.range(), team_.size(), rank);
    *share.mutable_next() = ShareOf(assignment.next(), team_.size(), rank);
    team_.Send(rank, order);
  }
  if (!assignment.evaluate()) {
    // No chunk of it can arrive before every device has loaded the staged weights and pushed.
    pulling_ = assignment.attempt();
    transfers_->Pull(pulling_);
  }

  v1::PushHeader header;
  header.set_attempt(assignment.attempt());
  header.set_base(assignment.base());
  header.set_rank(assignment.rank());
  header.set_shares(assignment.shares());
  return Collect(Round(assignment.attempt(), team_.size(), busy), header);
}

absl::StatusOr<bool> Hub::Stage(uint64_t version) {
  if (std::exchange(pulling_, version) != version) transfers_->Pull(version);
  while (pulled_.version != version) GRADSUM_RETURN_IF_ERROR(Pump().status());
  return pulled_.whole;
}

// Even a dropped attempt runs until every device has reported, so that all have made the same
// collective calls.
absl::Status Hub::Collect(Round round, const v1::PushHeader& header) {
  bool dropped = false;
  bool awaiting_counts = false;
  const auto answer_counts = [&](const v1::DeviceOrder& answer) {
    for (int rank = 0; rank < round.busy(); ++rank) team_.Send(rank, answer);
    awaiting_counts = false;
  };
  v1::DeviceOrder answer;
  v1::WorkRequest request;
  while (!round.Finished()) {
    // Whatever follows a Drop belongs to a later attempt, and stays in the queue.
    while (!dropped && !orders_.empty() &&
           (orders_.front().has_counts() || orders_.front().has_drop())) {
      dropped = orders_.front().has_drop();
      if (!dropped) {
        *answer.mutable_counts() = orders_.front().counts();
        answer_counts(answer);
      }
      orders_.pop_front();
    }
    if (dropped && awaiting_counts) {
      answer.mutable_drop();
      answer_counts(answer);
    }

    GRADSUM_ASSIGN_OR_RETURN(std::optional<FromDevice> from, Pump());
    if (!from) continue;
    v1::DeviceEvent& event = from->event;
    if (event.has_bucket()) {
      const std::optional<v1::BucketReady> bucket = round.Add(event.bucket());
      if (bucket && !dropped) transfers_->Push(header, *bucket);
    } else if (event.has_piece()) {
      *request.mutable_piece() = std::move(*event.mutable_piece());
      coordinator_->Write(request);
    } else if (event.has_report()) {
      round.Add(from->rank, event.report());
    } else if (std::optional<v1::Counts> counts = round.Add(from->rank, event.counts())) {
      awaiting_counts = true;
      if (header.shares() == 1) {
        *answer.mutable_counts() = *std::move(counts);
        answer_counts(answer);
      } else if (!dropped) {
        *request.mutable_counts() = *std::move(counts);
        coordinator_->Write(request);
      }
    }
  }

  absl::StatusOr<v1::Report> report = round.TotalReport();
  task_failed_ = !report.ok();
  GRADSUM_RETURN_IF_ERROR(report.status());
  *request.mutable_report() = *std::move(report);
  if (!dropped) coordinator_->Write(request);
  return absl::OkStatus();
}

}  // namespace gradsum
