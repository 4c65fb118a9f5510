#include <algorithm>

#include "server/coordinator/coordinator.h"

namespace gradsum {
namespace {

v1::WorkerStatus StatusOf(const WorkerSeat& worker) {
  v1::WorkerStatus status;
  status.set_number(worker.number);
  status.set_host(worker.host);
  status.set_ready(worker.state == WorkerSeat::State::kReady);
  for (const DeviceSeat& seat : worker.devices) {
    v1::DeviceStatus& device = *status.add_devices();
    device.set_name(seat.name);
    device.set_samples(seat.share);
    if (seat.recent_seconds > 0) {
      device.set_samples_per_second(seat.recent_samples / seat.recent_seconds);
    }
    *device.mutable_memory() = seat.memory;
  }
  return status;
}

}  // namespace

v1::JobStatus::State Coordinator::JobState() const {
  using Job = v1::JobStatus;
  if (phase_ == Phase::kEnded) return finished_ ? Job::STATE_FINISHED : Job::STATE_STOPPED;
  if (phase_ == Phase::kSaving || winding_down_) return Job::STATE_SAVING;
  if (phase_ == Phase::kGathering) return Job::STATE_WAITING;
  if (attempt_ || !flights_.empty()) {
    return evaluation_due_ ? Job::STATE_EVALUATING : Job::STATE_TRAINING;
  }
  return checkpoint_ && !roster_.ReadyWorkers().empty() ? Job::STATE_SAVING : Job::STATE_WAITING;
}

v1::JobStatus Coordinator::Status() const {
  v1::JobStatus status;
  status.set_task(job_.task());
  status.set_state(JobState());
  status.set_step(steps_);
  status.set_checkpoint_step(checkpoints_.saved_steps());
  status.set_shards_needed(options_.shards);
  if (model_) {
    status.set_total_steps(plan_.total_steps());
    status.set_total_epochs(plan_.total_epochs());
    status.set_epoch(plan_.EpochOfLast(std::max<int64_t>(steps_, 1)));
  }
  // From then on the roster no longer follows who leaves.
  if (phase_ == Phase::kEnded) return status;

  status.set_shards(static_cast<int>(roster_.shards.size()));
  for (const auto& [id, worker] : roster_.workers) *status.add_workers() = StatusOf(worker);
  if (status.state() == v1::JobStatus::STATE_WAITING) {
    const std::string missing = WhoIsMissing();
    status.set_waiting_for(missing.empty() ? Holdup() : missing);
  } else if ((attempt_ || !flights_.empty()) &&
             now_ - moved_at_ > std::max(options_.patience, 3 * expected_time_)) {
    status.set_waiting_for(Holdup());
  }
  return status;
}

}  // namespace gradsum
