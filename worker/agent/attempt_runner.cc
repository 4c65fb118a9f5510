#include "worker/agent/attempt_runner.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/config/consistency.h"
#include "common/protocol/shares.h"

namespace gradsum {

using v1::PullRequest;

AttemptRunner::AttemptRunner(WorkerIo& io, StateHolder& holder, const v1::Job& job,
                             const v1::Partition& partition, int devices,
                             std::unique_ptr<ShardClient> shards)
    : io_(io),
      holder_(holder),
      devices_(devices),
      has_tables_(!partition.schema().tables().empty()),
      pulls_sums_(partition.sums_only()),
      shards_(std::move(shards)) {
  if (HasLocalSteps(job)) round_.emplace(io, job, partition.schema());
}

absl::Status AttemptRunner::Begin(v1::Assignment assignment) {
  const auto fits = [&](const auto& work) { return work.devices_size() == devices_; };
  if (!fits(assignment) || !std::ranges::all_of(assignment.local_steps(), fits)) {
    return absl::OutOfRangeError("the server gave out shares for other devices than these");
  }
  assignment_ = std::move(assignment);
  header_.set_attempt(assignment_.attempt());
  header_.set_base(assignment_.base());
  header_.set_rank(assignment_.rank());
  header_.set_shares(assignment_.shares());
  stage_ = Stage::kFetching;
  stage_began_ = io_.Now();
  // A new assignment means that the last attempt was committed or dropped.
  shards_->AbandonPushes();
  had_samples_ = assignment_.rank() < assignment_.shares();
  const bool pushes = had_samples_ && !assignment_.keeps_gradient();
  network_bytes_ = ((pushes ? 1 : 0) + (assignment_.pulls_update() ? 1 : 0)) *
                   shards_->NetworkBytes(PullRequest::FORM_UPDATE);
  if (loaded_ == header_.base()) return absl::OkStatus();
  if (has_tables_) Request(CatchUpRows{header_.base()});
  if (pulls_sums_) return absl::OkStatus();
  if (pull_.version != header_.base()) Pull(header_.base(), PullRequest::FORM_FULL);
  if (pull_.form != PullRequest::FORM_UPDATE) {
    network_bytes_ += shards_->NetworkBytes(PullRequest::FORM_FULL);
  }
  return absl::OkStatus();
}

absl::Status AttemptRunner::Advance() {
  const bool pushes_rows = has_tables_ && header_.shares() > 0 && !assignment_.evaluate();
  StageArrivedBuckets();

  // Wait for the base version, unless the devices have it, and then set them to work.
  if (stage_ == Stage::kFetching) {
    v1::DeviceWork work;
    if (!FetchBase(work)) return absl::OkStatus();
    if (round_ && !assignment_.evaluate()) {
      LocalRound& round = *round_;
      ToAllDevices(round.Begin(assignment_));
      ContinueRound(round);
      return absl::OkStatus();
    }
    *work.mutable_assignment() = assignment_;
    // A dropped round leaves its own weights on the devices.
    if (round_) work.set_load_weights(true);
    if (had_samples_) {
      Compute(std::move(work));
    } else {
      stage_ = Stage::kAwaitingSum;
      report_.Clear();
      report_.set_attempt(header_.attempt());
    }
    // No chunk of the update can arrive before every device has loaded the staged weights and
    // pushed.
    if (assignment_.pulls_update()) Pull(header_.attempt(), PullRequest::FORM_UPDATE);
  }

  // Buckets are pushed as the devices finish them. Wait until every device has reported.
  if (stage_ == Stage::kComputing && computation_ && computation_->finished()) {
    if (computation_->dropped()) {
      GiveUp();
      return absl::OkStatus();
    }
    GRADSUM_ASSIGN_OR_RETURN(report_, computation_->TotalReport());
    for (v1::DeviceSeconds& seconds : *report_.mutable_seconds()) {
      seconds.set_network(seconds.network() + seconds_fetching_);
    }
    seconds_fetching_ = 0;
    if (round_ && !assignment_.local_steps().empty()) {
      if (round_->has_ended()) {
        Report(round_->TakeReport());
        return absl::OkStatus();
      }
      GRADSUM_RETURN_IF_ERROR(round_->OnReport(std::exchange(report_, {})));
      ContinueRound(*round_);
      return absl::OkStatus();
    }
    stage_ = Stage::kPushingRows;
    stage_began_ = io_.Now();
    if (pushes_rows) {
      header_.set_lr_factor(report_.lr_factor());
      Request(PushRows{header_, computation_->TakeRowGradients()});
    }
    StageArrivedBuckets();
    // The report has to wait for the others, who may never finish if they wait for this worker.
    if (pulls_sums_ && assignment_.pulls_update() && header_.shares() > 1) AnnounceEndOfExchanges();
  }

  // Report once the shards have the rows' gradients too.
  if (stage_ == Stage::kPushingRows && open_row_requests_ == 0) {
    if (pushes_rows) io_.EndSpan("push rows", stage_began_);
    stage_ = Stage::kAwaitingSum;
  }

  // Devices that run the optimizer must have the whole sum before the step can commit.
  if (stage_ == Stage::kAwaitingSum) {
    const bool awaits = pulls_sums_ && assignment_.pulls_update();
    if (awaits && pulled_.version != header_.attempt()) return absl::OkStatus();
    awaits && !pulled_.whole ? GiveUp() : Report(std::exchange(report_, {}));
  }

  // They then update, once their copies of tables have had the step too.
  if (stage_ == Stage::kCommitting && open_row_requests_ == 0) {
    holder_.Commit(std::exchange(commit_, {}));
    ++versions_loaded_;
    BecomeIdle();
  }
  return absl::OkStatus();
}

void AttemptRunner::StageArrivedBuckets() {
  const bool is_idle = stage_ != Stage::kComputing;
  // Several GPUs gather each bucket, and must all do so at the same point among their collectives.
  if (pull_.staged == pull_.arrived || (!is_idle && devices_ > 1)) return;
  // What comes late of a dropped attempt would overwrite this one's gradient.
  if ((pulls_sums_ || !is_idle) && pull_.version != header_.attempt()) return;
  shards_->Stage(std::exchange(pull_.staged, pull_.arrived), pull_.arrived, pull_.form, is_idle);
}

void AttemptRunner::AnnounceEndOfExchanges() {
  v1::WorkRequest request;
  request.mutable_wait()->set_attempt(header_.attempt());
  request.mutable_wait()->set_kind(v1::Wait::KIND_AT_END);
  request.mutable_wait()->set_exchanges(report_.exchanges());
  io_.ToCoordinator(std::move(request));
}

bool AttemptRunner::FetchBase(v1::DeviceWork& work) {
  if (loaded_ == header_.base()) return true;
  if (open_row_requests_ > 0) return false;
  if (!pulls_sums_) {
    if (pulled_.version != header_.base()) return false;
    // The shards have moved on, so this attempt was dropped long ago.
    if (!pulled_.whole) {
      GiveUp();
      return false;
    }
    shards_->Adopt(pull_.form == PullRequest::FORM_UPDATE);
    work.set_load_weights(true);
    ++versions_loaded_;
  }
  loaded_ = header_.base();
  seconds_fetching_ = io_.EndSpan("wait for weights", stage_began_);
  return true;
}

void AttemptRunner::BeginCommit(v1::Commit commit) {
  stage_ = Stage::kCommitting;
  commit_ = std::move(commit);
  if (commit_.kind() != v1::Commit::KIND_STEP || commit_.keeps_gradient()) return;
  shards_->Adopt(had_samples_);
  loaded_ = commit_.attempt();
  if (has_tables_) Request(CatchUpRows{loaded_});
}

void AttemptRunner::BeginComputation(int busy, bool shared) {
  const auto on_bucket = [this](const v1::BucketReady& bucket) { shards_->Push(header_, bucket); };
  stage_ = Stage::kComputing;
  computation_.emplace(io_,
                       Computation::Options{header_.attempt(), devices_, busy, shared, on_bucket});
}

void AttemptRunner::Compute(v1::DeviceWork work) {
  const auto shares = std::exchange(*work.mutable_assignment()->mutable_devices(), {});
  const auto busy = static_cast<int>(std::ranges::count_if(
      shares, [](const v1::DeviceShare& share) { return SizeOf(share.range()) > 0; }));
  const bool shared = work.assignment().shares() > 1;
  BeginComputation(busy, shared);
  work.set_busy_devices(busy);
  work.set_sent_at(io_.Now());
  work.set_alone(!shared && busy == 1);
  v1::DeviceOrder order;
  *order.mutable_work() = std::move(work);
  v1::DeviceShare& own = *order.mutable_work()->mutable_assignment()->add_devices();
  // The first device goes last, so that its threads don't take the core from this one early.
  for (int rank = devices_ - 1; rank >= 0; --rank) {
    own = shares[rank];
    io_.ToDevice(rank, order);
  }
}

void AttemptRunner::AskAllDevices(const v1::DeviceOrder& order) {
  BeginComputation(/*busy=*/0, /*shared=*/false);
  ToAllDevices(order);
}

void AttemptRunner::ContinueRound(LocalRound& round) {
  v1::DeviceOrder order = round.NextOrder(assignment_);
  if (order.has_work()) return Compute(std::move(*order.mutable_work()));
  AskAllDevices(order);
  if (!order.has_end_round()) return;
  // The update overwrites the only copy of the base.
  loaded_ = 0;
  Pull(header_.attempt(), PullRequest::FORM_UPDATE);
}

void AttemptRunner::Report(v1::Report report) {
  report.set_bytes_sent(network_bytes_);
  BecomeIdle();
  v1::WorkRequest answer;
  *answer.mutable_report() = std::move(report);
  io_.ToCoordinator(std::move(answer));
}

// The coordinator may give this worker nothing new until it hears that the worker is free.
void AttemptRunner::GiveUp() {
  v1::WorkRequest answer;
  answer.mutable_redo()->set_attempt(assignment_.attempt());
  answer.mutable_redo()->set_cause(v1::Redo::CAUSE_RETRY);
  BecomeIdle();
  if (answer.redo().attempt() != 0) io_.ToCoordinator(std::move(answer));
}

void AttemptRunner::BecomeIdle() {
  stage_ = Stage::kIdle;
  assignment_.Clear();
  header_.Clear();
  computation_.reset();
}

void AttemptRunner::Cancel() {
  if (stage_ == Stage::kComputing && computation_) return computation_->Drop();
  BecomeIdle();
}

// Whatever follows a Drop belongs to a later attempt.
bool AttemptRunner::CanTake(const v1::WorkResponse& order) const {
  return stage_ == Stage::kIdle ||
         (stage_ == Stage::kComputing && computation_ && !computation_->dropped() &&
          (order.has_counts() || order.has_drop()));
}

absl::Status AttemptRunner::Obey(v1::WorkResponse order) {
  v1::DeviceOrder passed_on;
  if (order.has_assignment()) return Begin(std::move(*order.mutable_assignment()));
  if (computation_) {
    order.has_drop() ? computation_->Drop()
                     : computation_->OnCounts(std::move(*order.mutable_counts()));
  } else if (order.has_commit()) {
    BeginCommit(std::move(*order.mutable_commit()));
  } else if (order.has_snapshot_request() || order.has_snapshot_part()) {
    holder_.Obey(std::move(order));
  } else if (order.has_upload()) {
    header_.set_attempt(order.upload().attempt());
    header_.set_shares(1);
    passed_on.mutable_upload();
    AskAllDevices(passed_on);
  } else if (order.has_score()) {
    stage_ = Stage::kComputing;
    computation_.emplace(io_, Computation::Options{.attempt = order.score().attempt()});
    passed_on.mutable_score();
    io_.ToDevice(0, passed_on);
  } else if (order.has_state()) {
    *passed_on.mutable_state() = std::move(*order.mutable_state());
    ToAllDevices(passed_on);
  } else if (order.has_predictions()) {
    *passed_on.mutable_predictions() = std::move(*order.mutable_predictions());
    io_.ToDevice(0, passed_on);
  }
  return absl::OkStatus();
}

absl::Status AttemptRunner::OnDevice(int rank, v1::DeviceEvent event) {
  if (event.has_wanted_rows()) {
    Request(FetchRows{rank, header_.base(), std::move(*event.mutable_wanted_rows())});
  } else if (event.has_row_block()) {
    Request(UploadRows{rank, header_.attempt(), std::move(*event.mutable_row_block())});
  } else if (computation_) {
    return computation_->OnDevice(rank, std::move(event));
  }
  return absl::OkStatus();
}

absl::Status AttemptRunner::OnShards(const ShardEvent& event) {
  if (const auto* pulled = std::get_if<PullEnded>(&event)) pulled_ = *pulled;
  if (const auto* some = std::get_if<BucketsArrived>(&event);
      some && some->version == pull_.version) {
    pull_.arrived = some->buckets;
  }
  if (const auto* rows = std::get_if<RowsArrived>(&event)) {
    rows->rank ? io_.ToDevice(*rows->rank, rows->order) : ToAllDevices(rows->order);
  }
  const auto* ended = std::get_if<RowsEnded>(&event);
  if (ended == nullptr) return absl::OkStatus();
  --open_row_requests_;
  network_bytes_ += ended->network_bytes;
  return ended->status;
}

void AttemptRunner::Pull(uint64_t version, PullRequest::Form form) {
  pull_ = {version, form};
  // An earlier pull of the same version may have been overwritten since.
  pulled_ = {};
  shards_->Pull(version, form);
}

void AttemptRunner::Request(RowRequest request) {
  ++open_row_requests_;
  shards_->Request(std::move(request));
}

void AttemptRunner::ToAllDevices(const v1::DeviceOrder& order) {
  for (int rank = 0; rank < devices_; ++rank) io_.ToDevice(rank, order);
}

}  // namespace gradsum
