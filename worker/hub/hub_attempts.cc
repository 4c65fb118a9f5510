#include <algorithm>
#include <utility>

#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/job/consistency.h"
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
  Round round(attempt, team_.size(), /*busy=*/0);
  GRADSUM_ASSIGN_OR_RETURN(std::optional<v1::Report> report, Collect(round, header));
  if (!report) return absl::OkStatus();
  GRADSUM_RETURN_IF_ERROR(rows_->Push(header, {}));
  SendReport(*std::move(report));
  return absl::OkStatus();
}

absl::Status Hub::Score(uint64_t attempt) {
  v1::DeviceOrder order;
  order.mutable_score();
  team_.Send(0, order);
  Round round(attempt, /*devices=*/1, /*busy=*/0);
  GRADSUM_ASSIGN_OR_RETURN(std::optional<v1::Report> report, Collect(round, v1::PushHeader()));
  if (report) SendReport(*std::move(report));
  return absl::OkStatus();
}

absl::Status Hub::Work(const v1::Assignment& assignment) {
  if (assignment.devices_size() != team_.size()) {
    return absl::OutOfRangeError("the server gave out shares for other devices than these");
  }
  GRADSUM_ASSIGN_OR_RETURN(std::optional<v1::Report> report, Attempt(assignment));
  const bool reported = report.has_value();
  if (report) {
    SendReport(*std::move(report));
  } else if (IsAsync(job_)) {
    // The coordinator gives this worker nothing new until it hears that it is free.
    v1::WorkRequest request;
    request.mutable_redo()->set_attempt(assignment.attempt());
    coordinator_->Write(request);
  }
  // A GPU loads its weights in no time, and int8 stages changes.
  may_load_early_ = reported && IsSync(job_) && !assignment.evaluate() &&
                    pulling_ == assignment.attempt() && team_.devices()[0] == kCpu &&
                    wire_ != Format::kInt8 && transfers_->NetworkBytes(wire_) > 0;
  LoadEarly();
  return absl::OkStatus();
}

absl::StatusOr<std::optional<v1::Report>> Hub::Attempt(const v1::Assignment& assignment) {
  const int64_t start = SteadyNanos();
  // A new assignment means that the last attempt was committed or dropped.
  transfers_->AbandonPushes();
  // Those of an evaluation or a dropped attempt are no step's.
  rows_->TakeNetworkBytes();
  Round::Traffic traffic = {.bytes = (IsAsync(job_) ? 1 : 2) * transfers_->NetworkBytes(wire_)};
  may_load_early_ = may_load_early_ && assignment.base() == pulling_;
  v1::DeviceWork work;
  work.set_load_weights(loaded_ != assignment.base());
  if (work.load_weights()) {
    GRADSUM_ASSIGN_OR_RETURN(const bool adopted, Adopt(assignment.base()));
    // The shards have moved on, so this attempt was dropped long ago.
    if (!adopted) return std::nullopt;
    if (!pulling_update_) {
      traffic.bytes += transfers_->NetworkBytes(PulledFormat(wire_, v1::PullRequest::FORM_REPLICA));
    }
    timeline_.Add(lane_, "wait for weights", start);
  }
  traffic.seconds = SecondsBetween(start, SteadyNanos());
  if (local_ && !assignment.evaluate()) return TrainLocally(assignment, traffic);

  *work.mutable_assignment() = assignment;
  if (local_) {
    GRADSUM_RETURN_IF_ERROR(Guard([&] { local_->Reset(); }));
    GRADSUM_RETURN_IF_ERROR(PublishLocalWeights(work));
  }
  Order(std::move(work));
  // No chunk of it can arrive before every device has loaded the staged weights and pushed.
  if (IsSync(job_) && !assignment.evaluate()) PullUpdate(assignment.attempt());

  v1::PushHeader header = HeaderFor(assignment);
  Round round(assignment.attempt(), team_.size(), BusyDevices(assignment), traffic);
  GRADSUM_ASSIGN_OR_RETURN(std::optional<v1::Report> report, Collect(round, header));
  if (!report || assignment.evaluate() || !rows_->any()) return report;
  const Timeline::Scope span(timeline_, lane_, "push rows");
  header.set_lr_factor(report->lr_factor());
  GRADSUM_RETURN_IF_ERROR(BlameTaskFor(rows_->Push(header, round.TakeRowGradients())));
  report->set_bytes_sent(report->bytes_sent() + rows_->TakeNetworkBytes());
  return report;
}

absl::StatusOr<bool> Hub::Adopt(uint64_t version) {
  if (std::exchange(pulling_, version) != version) {
    // An earlier pull of it may have been overwritten since.
    pulled_ = {};
    pulling_update_ = false;
    transfers_->Pull(version, v1::PullRequest::FORM_REPLICA);
  }
  GRADSUM_RETURN_IF_ERROR(rows_->CatchUp(version, [&](v1::Rows rows) {
    v1::DeviceOrder order;
    *order.mutable_changed_rows() = std::move(rows);
    team_.SendToAll(order);
  }));
  while (pulled_.version != version) GRADSUM_RETURN_IF_ERROR(Pump().status());
  may_load_early_ = false;
  if (!pulled_.whole) return false;
  GRADSUM_RETURN_IF_ERROR(Guard([&] { port_->Adopt(pulling_update_); }));
  loaded_ = version;
  ++versions_loaded_;
  return true;
}

void Hub::PullUpdate(uint64_t attempt) {
  pulling_ = attempt;
  pulling_update_ = true;
  staged_ = 0;
  transfers_->Pull(attempt, v1::PullRequest::FORM_UPDATE);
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

int Hub::BusyDevices(const v1::Assignment& assignment) {
  return static_cast<int>(std::ranges::count_if(
      assignment.devices(),
      [](const v1::DeviceShare& share) { return SizeOf(share.range()) > 0; }));
}

v1::PushHeader Hub::HeaderFor(const v1::Assignment& assignment) {
  v1::PushHeader header;
  header.set_attempt(assignment.attempt());
  header.set_base(assignment.base());
  header.set_rank(assignment.rank());
  header.set_shares(assignment.shares());
  return header;
}

void Hub::Order(v1::DeviceWork work) {
  work.set_sent_at(SteadyNanos());
  work.set_alone(work.assignment().shares() == 1 && BusyDevices(work.assignment()) == 1);
  const auto shares = std::exchange(*work.mutable_assignment()->mutable_devices(), {});
  v1::DeviceOrder order;
  *order.mutable_work() = std::move(work);
  v1::DeviceShare& own = *order.mutable_work()->mutable_assignment()->add_devices();
  // The first device goes last, so that its threads don't take the core from this one early.
  for (int rank = team_.size() - 1; rank >= 0; --rank) {
    own = shares[rank];
    team_.Send(rank, order);
  }
}

void Hub::SendReport(v1::Report report) {
  FaultPoint("report");
  v1::WorkRequest request;
  *request.mutable_report() = std::move(report);
  timeline_.AttachTo(request);
  coordinator_->Write(request);
}

}  // namespace gradsum
