#include "worker/agent/worker_agent.h"

#include <utility>

#include <google/protobuf/util/message_differencer.h>

#include "common/base/status.h"
#include "common/protocol/agreement.h"

namespace gradsum {
namespace {

// The task is at fault, so any worker would fail in the same way.
v1::WorkRequest TaskFailure(const absl::Status& status) {
  v1::WorkRequest request;
  *request.mutable_failure() = ToOutcome(status);
  return request;
}

// Which shard has a chunk is nothing to the devices.
bool SameChunks(v1::Partition first, const v1::Partition& second) {
  first.set_shards(second.shards());
  return google::protobuf::util::MessageDifferencer::Equals(first, second);
}

}  // namespace

void WorkerAgent::Join() {
  Disconnect();
  stage_ = Stage::kWaiting;
  failed_starts_ = failed_before_commit() ? failed_starts_ + 1 : 0;
  has_failed_ = has_seen_commit_ = false;
  termination_.reset();
  v1::WorkRequest request;
  v1::WorkerHello& hello = *request.mutable_hello() = options_.hello;
  hello.set_protocol(kProtocolVersion);
  hello.set_rejoining(has_trained_);
  if (partition_) *hello.mutable_loaded_job() = job_;
  if (const auto& held = holder_.held()) *hello.mutable_state() = *held;
  io_.ToCoordinator(std::move(request));
}

void WorkerAgent::Handle(AgentEvent event) {
  absl::Status status;
  if (auto* order = std::get_if<v1::WorkResponse>(&event)) {
    // A snapshot goes out beside the attempts, so its acknowledgements don't wait their turn.
    if (order->has_snapshot_taken() || (hands_over_ && order->has_snapshot_request())) {
      holder_.Obey(std::move(*order));
    } else if (stage_ != Stage::kStopped) {
      orders_.push_back(std::move(*order));
    }
  } else if (auto* from = std::get_if<FromDevice>(&event)) {
    status = OnDevice(from->rank, std::move(from->event));
  } else if (const auto* from_shards = std::get_if<ShardEvent>(&event)) {
    status = OnShards(*from_shards);
  } else if (const auto* fault = std::get_if<DeviceFault>(&event)) {
    reusable_ = false;
    StopWithFault(fault->status);
  } else if (auto* termination = std::get_if<Termination>(&event)) {
    termination_ = std::move(*termination);
    holder_.ForgetTransfers();
    Stop({});
  } else {
    v1::WorkRequest request;
    request.mutable_leave();
    io_.ToCoordinator(std::move(request));
  }
  if (status.ok() && tends_devices()) status = Advance();
  if (status.ok()) return;
  reusable_ = false;
  const bool blames_task = stage_ == Stage::kReady && absl::IsInvalidArgument(status);
  blames_task ? Stop(TaskFailure(status)) : StopWithFault(status);
}

absl::Status WorkerAgent::OnDevice(int rank, v1::DeviceEvent event) {
  if (event.has_failure()) {
    reusable_ = false;
    Stop(TaskFailure(WithContext(ToStatus(event.failure()), options_.hello.devices(rank))));
  } else if (stage_ == Stage::kLoading && event.has_progress()) {
    v1::WorkRequest request;
    request.mutable_progress();
    if (--devices_building_ == 0) io_.ToCoordinator(std::move(request));
  } else if (stage_ == Stage::kLoading || stage_ == Stage::kSettingUp) {
    answers_[rank] = std::move(event);
    if (--answers_awaited_ == 0) return stage_ == Stage::kLoading ? FinishLoading() : Connect();
  } else if (!holder_.OnDevice(rank, event) && runner_ && tends_devices()) {
    return runner_->OnDevice(rank, std::move(event));
  }
  return absl::OkStatus();
}

absl::Status WorkerAgent::OnShards(const ShardEvent& event) {
  // The links of an earlier incarnation may have left events behind.
  if (!runner_ || (stage_ == Stage::kStopped && !hands_over_)) return absl::OkStatus();
  if (const auto* fault = std::get_if<ShardFault>(&event)) {
    StopWithFault(fault->status);
    return absl::OkStatus();
  }
  if (!std::holds_alternative<ShardsConnected>(event)) return runner_->OnShards(event);
  stage_ = Stage::kReady;
  v1::WorkRequest request;
  request.mutable_done();
  io_.ToCoordinator(std::move(request));
  return absl::OkStatus();
}

absl::Status WorkerAgent::Advance() {
  while (true) {
    if (runner_) {
      GRADSUM_RETURN_IF_ERROR(runner_->Advance());
      has_trained_ = has_trained_ || runner_->versions_loaded() > 0;
      has_seen_commit_ = runner_->versions_loaded() > 1;
    }
    if (orders_.empty()) return absl::OkStatus();
    v1::WorkResponse& order = orders_.front();
    if (stage_ == Stage::kWaiting) {
      if (order.has_job()) Load(order.job());
      if (order.has_setup()) GRADSUM_RETURN_IF_ERROR(SetUp(order.setup()));
    } else if (stage_ == Stage::kReady && runner_ && runner_->CanTake(order)) {
      AttemptRunner& runner = *runner_;
      NoteStateChange(order);
      GRADSUM_RETURN_IF_ERROR(runner.Obey(std::move(order)));
    } else {
      return absl::OkStatus();
    }
    orders_.pop_front();
  }
}

void WorkerAgent::Load(v1::Job job) {
  // The coordinator has compared the job with the one that the devices have loaded.
  if (partition_) {
    v1::WorkRequest request;
    *request.mutable_loaded() = description_;
    return io_.ToCoordinator(std::move(request));
  }
  job_ = job;
  if (!options_.hello.root().empty()) job.set_folder(options_.hello.root());
  stage_ = Stage::kLoading;
  answers_.assign(devices(), {});
  answers_awaited_ = devices_building_ = devices();
  v1::DeviceOrder order;
  *order.mutable_load() = options_.load;
  *order.mutable_load()->mutable_job() = std::move(job);
  for (int rank = 0; rank < devices(); ++rank) {
    order.mutable_load()->set_rank(rank);
    io_.ToDevice(rank, order);
  }
}

absl::Status WorkerAgent::FinishLoading() {
  rendezvous_ = answers_[0].loaded().rendezvous();
  description_ = answers_[0].loaded().description();
  for (int rank = 1; rank < devices(); ++rank) {
    const v1::Description& device = answers_[rank].loaded().description();
    GRADSUM_RETURN_IF_ERROR(
        WithContext(CheckAgreement(description_, device), options_.hello.devices(rank)));
    for (int i = 0; i < description_.untrained_hashes_size(); ++i) {
      if (device.untrained_hashes(i) == description_.untrained_hashes(i)) continue;
      description_.set_untrained_hashes(i, 0);
    }
  }
  stage_ = Stage::kWaiting;
  v1::WorkRequest request;
  *request.mutable_loaded() = description_;
  io_.ToCoordinator(std::move(request));
  description_.clear_warnings();
  return absl::OkStatus();
}

absl::Status WorkerAgent::SetUp(v1::WorkerSetup setup) {
  const bool traced = std::exchange(setup_, std::move(setup)).trace();
  if (partition_) {
    if (SameChunks(*partition_, setup_.partition()) && traced == setup_.trace()) return Connect();
    return absl::UnavailableError("the chunks or --trace have changed, so it must start again");
  }
  stage_ = Stage::kSettingUp;
  answers_awaited_ = devices();
  v1::DeviceOrder order;
  v1::DeviceSetup& own = *order.mutable_setup() = options_.setup;
  *own.mutable_partition() = setup_.partition();
  own.set_rendezvous(rendezvous_);
  own.set_trace(setup_.trace());
  for (int rank = 0; rank < devices(); ++rank) io_.ToDevice(rank, order);
  return absl::OkStatus();
}

// Before the first assignment, so that a shard that is out of reach holds up no step.
absl::Status WorkerAgent::Connect() {
  const v1::Schema& schema = partition_.emplace(setup_.partition()).schema();
  // A device that waits for rows from a lost shard would never become idle.
  if (!schema.tables().empty()) reusable_ = false;
  GRADSUM_ASSIGN_OR_RETURN(auto shards, io_.Connect(job_, setup_));
  runner_.emplace(io_, holder_, job_, *partition_, devices(), std::move(shards));
  stage_ = Stage::kConnecting;
  return absl::OkStatus();
}

// After a rollback the devices' state is too new. The coordinator corrects every tensor whose hash
// is unknown, but nothing takes an attribute back to the value that the task was built with.
void WorkerAgent::NoteStateChange(const v1::WorkResponse& order) {
  for (const v1::StatePiece& piece : order.state().pieces()) {
    if (!piece.attribute().empty()) {
      reusable_ = false;
    } else if (piece.tensor() >= 0 && piece.tensor() < description_.untrained_hashes_size()) {
      description_.set_untrained_hashes(piece.tensor(), 0);
    }
  }
}

// The coordinator has the last word: the job may be over, which would explain a lost shard.
void WorkerAgent::Stop(v1::WorkRequest report) {
  if (std::exchange(stage_, Stage::kStopped) == Stage::kStopped) return;
  hands_over_ = report.has_failure() && holder_.held();
  has_failed_ = report.kind_case() != v1::WorkRequest::KIND_NOT_SET;
  if (has_failed_) io_.ToCoordinator(std::move(report));
  if (runner_ && tends_devices()) runner_->Cancel();
  for (v1::WorkResponse& order : std::exchange(orders_, {})) {
    if (hands_over_ && order.has_snapshot_request()) holder_.Obey(std::move(order));
  }
}

void WorkerAgent::StopWithFault(const absl::Status& status) {
  v1::WorkRequest request;
  *request.mutable_fault() = ToOutcome(status);
  Stop(std::move(request));
}

std::optional<WorkerEnding> WorkerAgent::ending() const {
  if (!termination_) return std::nullopt;
  WorkerEnding ending = {*termination_, has_trained_, failed_before_commit()};
  ending.holds_state = holds_state();
  // A fresh start may mend what keeps failing, but it gives up the state.
  const bool needs_fresh_start = ending.failed_before_commit &&
                                 (!ending.holds_state || failed_starts_ + 1 >= kMostFailedStarts);
  ending.can_reattach = termination_->rejoin && !termination_->restart &&
                        !termination_->finishing && !needs_fresh_start && reusable_ && partition_;
  return ending;
}

}  // namespace gradsum
