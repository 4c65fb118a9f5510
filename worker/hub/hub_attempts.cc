#include <algorithm>
#include <utility>

#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/step/shares.h"
#include "common/step/wire_formats.h"
#include "common/tensor/guard.h"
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
  if (assignment.devices_size() != team_.size()) {
    return absl::OutOfRangeError("the server gave out shares for other devices than these");
  }
  const int64_t start = SteadyNanos();
  // A new assignment means that the last attempt was committed or dropped.
  transfers_->AbandonPushes();
  Round::Traffic traffic = {.bytes = 2 * transfers_->NetworkBytes(wire_)};
  may_load_early_ = may_load_early_ && assignment.base() == pulling_;
  const bool load_weights = loaded_ != assignment.base();
  if (load_weights) {
    GRADSUM_ASSIGN_OR_RETURN(const bool staged, Stage(assignment.base()));
    may_load_early_ = false;
    // The shards have moved on, so this attempt was dropped long ago.
    if (!staged) return absl::OkStatus();
    GRADSUM_RETURN_IF_ERROR(Guard([&] { port_->Adopt(pulling_update_); }));
    loaded_ = assignment.base();
    ++versions_loaded_;
    if (!pulling_update_) {
      traffic.bytes += transfers_->NetworkBytes(PulledFormat(wire_, v1::PullRequest::FORM_REPLICA));
    }
    timeline_.Add("hub", "wait for weights", start);
  }

  const auto busy = static_cast<int>(std::ranges::count_if(
      assignment.devices(),
      [](const v1::DeviceShare& share) { return SizeOf(share.range()) > 0; }));
  v1::DeviceOrder order;
  v1::DeviceWork& work = *order.mutable_work();
  work.set_sent_at(SteadyNanos());
  traffic.seconds = SecondsBetween(start, work.sent_at());
  work.set_load_weights(load_weights);
  work.set_alone(assignment.shares() == 1 && busy == 1);
  v1::Assignment& share = *work.mutable_assignment() = assignment;
  // The first device goes last, so that its threads don't take the core from this one early.
  for (int rank = team_.size() - 1; rank >= 0; --rank) {
    share.clear_devices();
    *share.add_devices() = assignment.devices(rank);
    team_.Send(rank, order);
  }
  if (!assignment.evaluate()) {
    // No chunk of it can arrive before every device has loaded the staged weights and pushed.
    pulling_ = assignment.attempt();
    pulling_update_ = true;
    staged_ = 0;
    transfers_->Pull(pulling_, v1::PullRequest::FORM_UPDATE);
  }

  v1::PushHeader header;
  header.set_attempt(assignment.attempt());
  header.set_base(assignment.base());
  header.set_rank(assignment.rank());
  header.set_shares(assignment.shares());
  GRADSUM_RETURN_IF_ERROR(
      Collect(Round(assignment.attempt(), team_.size(), busy, traffic), header));
  // A GPU loads its weights in no time, and int8 stages changes.
  may_load_early_ =
      !assignment.evaluate() && team_.gpu(0) == kCpu && wire_ != Format::kInt8 && traffic.bytes > 0;
  LoadEarly();
  return absl::OkStatus();
}

// CPU devices copy the new weights while the links are still busy, rather than once they are idle.
// If the attempt is then not committed, its base has to be pulled again.
void Hub::LoadEarly() {
  if (!may_load_early_ || staged_ == 0) return;
  loaded_ = 0;
  v1::DeviceOrder order;
  order.mutable_load_early()->set_version(pulling_);
  order.mutable_load_early()->set_size(staged_);
  team_.SendToAll(order);
}

absl::Status Hub::Score(uint64_t attempt) {
  v1::DeviceOrder order;
  order.mutable_score();
  team_.Send(0, order);
  return Collect(Round(attempt, /*devices=*/1, /*busy=*/0), v1::PushHeader());
}

absl::StatusOr<bool> Hub::Stage(uint64_t version) {
  if (std::exchange(pulling_, version) != version) {
    // An earlier pull of it may have been overwritten since.
    pulled_ = {};
    pulling_update_ = false;
    transfers_->Pull(version, v1::PullRequest::FORM_REPLICA);
  }
  while (pulled_.version != version) GRADSUM_RETURN_IF_ERROR(Pump().status());
  return pulled_.whole;
}

// Even a dropped attempt runs until every device has reported, so that all have made the same
// collective calls.
absl::Status Hub::Collect(Round round, const v1::PushHeader& header) {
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
    if (from->event.has_report()) round.Add(from->rank, from->event.report());
    if (from->event.has_redo()) {
      round.Add(from->rank, v1::Report());
      v1::WorkRequest request;
      *request.mutable_redo() = from->event.redo();
      request.mutable_redo()->set_device(from->rank);
      coordinator_->Write(request);
      v1::DeviceOrder drop;
      drop.mutable_drop();
      if (!std::exchange(dropped, true)) Answer(round, drop);
    }
    if (dropped) continue;
    if (absl::Status status = PassOn(*from, round, header); !status.ok()) {
      task_failed_ = true;
      return status;
    }
  }
  return absl::OkStatus();
}

absl::Status Hub::PassOn(FromDevice& from, Round& round, const v1::PushHeader& header) {
  v1::DeviceEvent& event = from.event;
  v1::WorkRequest request;
  if (event.has_bucket()) {
    if (const auto bucket = round.Add(event.bucket())) transfers_->Push(header, *bucket);
  } else if (event.has_piece()) {
    *request.mutable_piece() = std::move(*event.mutable_piece());
  } else if (event.has_predictions()) {
    *request.mutable_predictions() = std::move(*event.mutable_predictions());
  } else if (event.has_report()) {
    if (from.rank < round.busy()) GRADSUM_RETURN_IF_ERROR(round.exchanges().Finish());
    if (!round.Finished()) return absl::OkStatus();
    GRADSUM_ASSIGN_OR_RETURN(*request.mutable_report(), round.TotalReport());
    FaultPoint("report");
    timeline_.AttachTo(request);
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

void Hub::Answer(const Round& round, const v1::DeviceOrder& answer) {
  for (int rank = round.busy() - 1; rank >= 0; --rank) team_.Send(rank, answer);
}

}  // namespace gradsum
