#include <algorithm>
#include <utility>

#include "common/job/consistency.h"
#include "common/job/schedule.h"
#include "common/step/shares.h"
#include "server/coordinator/coordinator.h"

namespace gradsum {
namespace {

int64_t SamplesOf(absl::Span<const v1::DeviceShare> devices) {
  return devices.back().range().end() - devices.front().range().begin();
}

}  // namespace

void Coordinator::StartEvaluation(const std::vector<MemberId>& workers) {
  v1::Range set;
  set.set_end(evaluation_size_);
  set = job_.group_size() == 0 && model_ && model_->evaluates_whole_batches()
            ? InBatches(set, job_.batch_size())
            : InGroups(set, job_.group_size());
  const Sharing sharing(roster_.DevicesOf(workers), one_pass_);
  attempt_ = Assign(workers, steps_,
                    {sharing.ForEvaluation(set, plan_.Batch(steps_), SizeOf(plan_.Batch(0)))});
}

void Coordinator::StartStep(const std::vector<MemberId>& workers) {
  const Sharing sharing(roster_.DevicesOf(workers), one_pass_);
  if (SizeOf(plan_.Batch(steps_)) > sharing.Capacity()) {
    return OnTooLittleMemory(sharing.Capacity());
  }
  if (IsLocal(job_)) return StartRound(workers);
  attempt_ =
      Assign(workers, steps_, {sharing.ForStep(plan_.Batch(steps_), plan_.Batch(steps_ + 1))});
}

// A job that stops on skipped steps may have bad samples, or weights that have diverged. The batch
// of the last step that committed tells which. Nothing commits of it.
void Coordinator::TryWeights(const std::vector<MemberId>& workers) {
  const int64_t step = steps_ - skipped_.in_a_row() - 1;
  if (step < 0 || !IsSync(job_)) {
    skipped_.NoteTrial(step >= 0 && skipped_.in_a_row() == 1);
    return Advance();
  }
  if (workers.empty()) return;
  const Sharing sharing(roster_.DevicesOf(workers), one_pass_);
  if (SizeOf(plan_.Batch(step)) > sharing.Capacity()) return OnTooLittleMemory(sharing.Capacity());
  attempt_ = Assign(workers, step, {sharing.ForStep(plan_.Batch(step), {})});
}

// The devices without samples, and so the workers that sit out, are at the end.
std::vector<Attempt::Share> Coordinator::SharesOf(const std::vector<MemberId>& workers,
                                                  const Deal& deal) const {
  std::vector<Attempt::Share> shares;
  for (auto device = deal.begin(); device != deal.end() && SizeOf(device->range()) > 0;) {
    Attempt::Share share = {.worker = workers[shares.size()], .begin = device->range().begin()};
    for (size_t left = roster_.workers.at(share.worker).devices.size(); left > 0;
         --left, ++device) {
      share.end = device->range().end();
      share.device_samples.push_back(SizeOf(device->range()));
    }
    shares.push_back(std::move(share));
  }
  return shares;
}

Attempt Coordinator::Assign(const std::vector<MemberId>& workers, int64_t batch,
                            const std::vector<Deal>& deals) {
  const auto lr_factor = [&](int64_t step) {
    return ScheduleFactor(job_.schedule(), step, plan_.total_steps());
  };
  std::vector<Attempt::Share> shares = SharesOf(workers, deals.front());
  // A trial of the weights goes back to an earlier batch, even if an evaluation is due.
  const bool evaluates = evaluation_due_ && batch == steps_;
  const bool is_round = IsLocal(job_) && !evaluates;
  v1::Assignment common;
  common.set_attempt(last_attempt_ + 1);
  common.set_base(version_);
  common.set_step(batch);
  common.set_evaluate(evaluates);
  common.set_shares(static_cast<int>(shares.size()));
  if (!evaluates) {
    if (IsSync(job_) && plan_.IsFull(batch)) count_guess_.AddTo(common);
    common.set_lr_factor(lr_factor(batch));
    common.set_loss_scale(job_.precision() == v1::PRECISION_FP16 ? loss_scale_.value() : 1);
  }
  int64_t samples = 0;
  for (const Deal& deal : deals) samples += SamplesOf(deal);

  size_t first = 0;
  for (Attempt::Share& share : shares) {
    WorkerSeat& worker = roster_.workers.at(share.worker);
    if (!worker.holdings) worker.holdings = kept_.HoldingsOf(worker.description);
    for (TellWorker& piece : kept_.CatchUp(share.worker, *worker.holdings)) {
      commands_.emplace_back(std::move(piece));
    }
    v1::Assignment& assignment = *ToWorker(share.worker).mutable_assignment() = common;
    assignment.set_last_counted(worker.last_counted);
    for (const Deal& deal : deals) {
      const auto own = absl::MakeConstSpan(deal).subspan(first, worker.devices.size());
      share.samples += SamplesOf(own);
      if (&deal == &deals.front()) assignment.mutable_devices()->Assign(own.begin(), own.end());
      if (!is_round) continue;
      v1::LocalStep& step = *assignment.add_local_steps();
      step.mutable_devices()->Assign(own.begin(), own.end());
      step.set_lr_factor(lr_factor(batch + assignment.local_steps_size() - 1));
      assignment.set_part_of_round(static_cast<double>(share.samples) /
                                   static_cast<double>(samples));
    }
    first += worker.devices.size();
    common.set_rank(common.rank() + 1);
  }
  Attempt attempt =
      Open(evaluates ? Attempt::Kind::kEvaluate : Attempt::Kind::kTrain, std::move(shares),
           {.batch = batch,
            .version = version_,
            .steps = steps_,
            .loss_scale = common.loss_scale(),
            .local_steps = is_round ? static_cast<int>(deals.size()) : 0,
            .kept = IsAsync(job_) ? kept_.Snapshot() : KeptBytes()});
  if (!common.assumed_counts().empty()) attempt.NoteCountsAssumed();
  return attempt;
}

std::string Coordinator::WhyTooLittleMemory(int64_t capacity) const {
  return absl::StrCat(
      "the devices hold at most ", capacity, " of the batch's ", SizeOf(plan_.Batch(steps_)),
      " samples, and BatchNorm over the whole batch allows one pass per device. Set group_size in "
      "the job, lower batch_size, or add devices");
}

void Coordinator::OnTooLittleMemory(int64_t capacity) {
  const std::string problem = WhyTooLittleMemory(capacity);
  const std::vector<MemberId> workers = roster_.ReadyWorkers();
  const bool some_are_missing =
      roster_.DevicesOf(workers).size() < most_devices_ || (restarted_ && most_devices_ == 0);
  if (workers.size() < roster_.workers.size() || (some_are_missing && options_.others_may_join)) {
    return WarnOnce("waiting for more workers: " + problem);
  }
  WindDown({absl::ResourceExhaustedError(problem)});
  Advance();
}

}  // namespace gradsum
