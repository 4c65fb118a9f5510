#include "server/coordinator/share_planner.h"

#include <algorithm>
#include <string>
#include <utility>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/protocol/shares.h"

namespace gradsum {
namespace {

// From the report of a step in which the devices had the samples that `share` names.
void NoteTimes(const Attempt::Share& share, const v1::Report& step,
               std::vector<DeviceStats>& devices) {
  if (step.seconds_size() != std::ssize(devices) || step.samples() != share.end - share.begin) {
    return;
  }
  for (int i = 0; i < std::ssize(devices); ++i) {
    // Only a device that finishes early can load ahead, which must not make it seem faster still.
    const v1::DeviceSeconds& own = step.seconds(i);
    devices[i].NoteTime(share.device_samples[i], own.data_ahead() + own.data() + own.compute());
    if (i < step.memory_size()) devices[i].memory = step.memory(i);
  }
}

}  // namespace

absl::Status SharePlanner::CheckFits(const std::vector<MemberId>& workers, int64_t batch) {
  const int64_t capacity = Among(workers).Capacity();
  const int64_t samples = SizeOf(run_.plan.Batch(batch));
  if (samples <= capacity) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the devices hold at most ", capacity, " of the batch's ", samples,
      " samples, and BatchNorm over the whole batch allows one pass per device. Set group_size in "
      "the job, lower batch_size, or add devices"));
}

void SharePlanner::OnTooLittleMemory(const absl::Status& error) {
  const std::vector<MemberId> ready = members_.ReadyWorkers();
  const bool some_are_missing = members_.DevicesOf(ready).size() < most_devices_ ||
                                (members_.restarted() && most_devices_ == 0);
  if (ready.size() < members_.workers.size() ||
      (some_are_missing && run_.options.others_may_join)) {
    return run_.out.WarnOnce(absl::StrCat("waiting for more workers: ", error.message()));
  }
  run_.StopOnError(error);
}

void SharePlanner::OnRedo(MemberId id, const v1::Redo& redo) {
  const bool has_groups = run_.job.group_size() > 0;
  if (redo.cause() == v1::Redo::CAUSE_NEEDS_ONE_PASS && !has_groups &&
      !std::exchange(one_pass_, true)) {
    run_.out.Say(
        "BatchNorm over the whole batch allows one pass per device, so a device that is short of "
        "memory gets a smaller share instead. With group_size it could make several");
  }
  if (redo.cause() != v1::Redo::CAUSE_OUT_OF_MEMORY) return;

  WorkerInfo& worker = members_.workers.at(id);
  DeviceStats& device = worker.devices[redo.device()];
  const std::string what =
      absl::StrCat(device.name, " ran out of memory on ", Counted(redo.samples(), "sample"));
  const bool own_batch = redo.evaluate() && run_.job.evaluation().batch_size() > 0;
  const bool whole_batch =
      own_batch || (redo.evaluate() && run_.model && run_.model->evaluates_whole_batches());
  if (redo.samples() > 1 && !has_groups && !whole_batch) {
    // The device may have been given as many again before its first report came.
    if (!device.NoteOutOfMemory(redo.samples(), redo.evaluate())) return;
    return run_.out.Warn(
        absl::StrCat(worker.name, ": ", what, "; trying again with fewer at a time"));
  }
  const char* advice = whole_batch && (own_batch || !has_groups)
                           ? ", which are one batch; set a lower evaluation.batch_size"
                           : ", which are one group; set a lower group_size";
  const absl::Status status = absl::ResourceExhaustedError(absl::StrCat(
      what, redo.samples() > 1 ? advice : "", "\n", redo.message().substr(0, kMaxTextBytes)));
  if (members_.workers.size() > 1) return members_.Dismiss(id, status);
  run_.StopOnError(WithContext(status, worker.name));
}

void SharePlanner::OnStep(const Attempt& attempt) {
  for (auto& [id, worker] : members_.workers) {
    if (worker.unanswered != 0) continue;
    for (DeviceStats& device : worker.devices) device.share = 0;
  }
  std::vector<MemberId> workers;
  for (const Attempt::Share& share : attempt.shares()) {
    workers.push_back(share.worker);
    std::vector<DeviceStats>& devices = members_.workers.at(share.worker).devices;
    if (!share.report) continue;
    NoteTimes(share, *share.report, devices);
    for (const v1::Report& step : share.report->local_steps()) NoteTimes(share, step, devices);
  }
  most_devices_ = std::max(most_devices_, members_.DevicesOf(workers).size());
  // Other shares would have devices start on other shards of the stream.
  if (run_.job.deterministic() || run_.job.stream_shards() > 0) return;
  Among(workers).Rebalance(run_.plan.Batch(0));
}

}  // namespace gradsum
