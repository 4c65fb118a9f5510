#include "server/coordinator/dispatcher.h"

#include <algorithm>
#include <cmath>

#include "common/config/schedule.h"
#include "common/layout/layout.h"
#include "common/protocol/clipping.h"
#include "common/protocol/shares.h"

namespace gradsum {

using Kind = Attempt::Kind;

Attempt& Dispatcher::Open(Kind kind, std::vector<Attempt::Share> shares, Attempt::Inputs inputs) {
  if (attempts_.empty()) run_.moved_at = run_.now;
  // Nothing says how long a first round takes, but it may well be minutes.
  const auto usual = time_per_step_.find(kind);
  expected_time_ = usual != time_per_step_.end() ? usual->second * std::max(inputs.local_steps, 1)
                                                 : absl::Seconds(inputs.local_steps);
  std::vector<MemberId> shards = ShardsFor(kind, inputs);
  return attempts_.emplace_back(++last_attempt_, kind, std::move(shares), std::move(shards),
                                std::move(inputs));
}

std::vector<MemberId> Dispatcher::ShardsFor(Kind kind, const Attempt::Inputs& inputs) const {
  if (kind == Kind::kEvaluate || kind == Kind::kScore || inputs.keeps_gradient) return {};
  std::vector<MemberId> shards = members_.ShardsInUse();
  if (kind == Kind::kTrain || !run_.updates_on_devices()) return shards;
  // Shards that only sum have nothing to be given but rows.
  const Layout layout = *Layout::Create(run_.partition);
  std::vector<MemberId> with_rows;
  for (int index = 0; index < std::ssize(shards); ++index) {
    if (layout.HasRowsOn(index)) with_rows.push_back(shards[index]);
  }
  return with_rows;
}

Attempt& Dispatcher::Assign(const std::vector<MemberId>& workers, Work work, Extend extend) {
  std::vector<Attempt::Share> shares;
  // The devices without samples, and so the workers that sit out, are at the end.
  for (auto device = work.shares.begin();
       device != work.shares.end() && SizeOf(device->range()) > 0;) {
    Attempt::Share share = {.worker = workers[shares.size()], .begin = device->range().begin()};
    for (size_t n = members_.workers.at(share.worker).devices.size(); n > 0; --n, ++device) {
      share.end = device->range().end();
      share.device_samples.push_back(SizeOf(device->range()));
    }
    share.samples = share.end - share.begin;
    shares.push_back(std::move(share));
  }

  v1::Assignment& common = work.common;
  common.set_attempt(last_attempt_ + 1);
  common.set_base(run_.version);
  common.set_step(work.batch);
  common.set_evaluate(work.kind == Kind::kEvaluate);
  common.set_shares(static_cast<int>(shares.size()));
  if (work.kind == Kind::kTrain) {
    common.set_lr_factor(ScheduleFactor(run_.job.schedule(), work.batch, run_.plan.total_steps()));
    common.set_loss_scale(run_.job.precision() == v1::PRECISION_FP16 ? run_.loss_scale.value() : 1);
  }
  *common.mutable_progress() = run_.Progress();
  const bool sums = work.kind == Kind::kTrain && run_.updates_on_devices();
  if (sums && workers.size() == 1 && members_.workers.at(workers[0]).sums_alone &&
      run_.partition.schema().tables().empty()) {
    common.set_keeps_gradient(true);
    common.set_pulls_update(false);
  }
  const MemberId leader = members_.Leader();
  size_t first = 0;
  for (Attempt::Share& share : shares) {
    WorkerInfo& worker = members_.workers.at(share.worker);
    if (!worker.state_versions) {
      worker.state_versions = run_.model_state.VersionsOf(worker.description);
    }
    if (!run_.updates_on_devices()) {
      run_.model_state.CatchUp(share.worker, *worker.state_versions, run_.out);
    }
    v1::Assignment& assignment = *members_.ToWorker(share.worker).mutable_assignment() = common;
    assignment.mutable_progress()->set_is_leader(share.worker == leader);
    assignment.set_last_counted(worker.last_counted);
    if (const std::pair place(common.rank(), common.shares());
        work.kind == Kind::kTrain && std::exchange(worker.place_in_batch, place) != place) {
      run_.bookmarks.AddTo(*assignment.mutable_bookmarks());
    }
    const auto own = absl::MakeConstSpan(work.shares).subspan(first, worker.devices.size());
    assignment.mutable_devices()->Assign(own.begin(), own.end());
    extend(share, assignment, first);
    first += own.size();
    common.set_rank(common.rank() + 1);
  }
  const auto followers =
      absl::MakeConstSpan(workers).subspan(sums ? shares.size() : workers.size());
  Attempt& attempt =
      Open(work.kind, std::move(shares),
           {.batch = work.batch,
            .version = run_.version,
            .steps = run_.steps,
            .loss_scale = common.loss_scale(),
            .local_steps = work.local_steps,
            .assumes_counts = !common.assumed_counts().empty(),
            .keeps_gradient = common.keeps_gradient(),
            .untrained = work.deferred && work.kind == Kind::kTrain ? run_.model_state.Snapshot()
                                                                    : UntrainedBytes()});
  if (work.deferred) attempt.Defer();
  for (const MemberId id : followers) {
    attempt.AddFollower(id);
    v1::Assignment& assignment = *members_.ToWorker(id).mutable_assignment() = common;
    for (size_t n = members_.workers.at(id).devices.size(); n > 0; --n) assignment.add_devices();
  }
  return attempt;
}

void Dispatcher::OnAnswer(MemberId worker, const v1::WorkRequest& request) {
  Attempt* const attempt = AttemptOf(worker);
  if (attempt == nullptr) return;
  const bool uploading = attempt->kind() == Kind::kUpload && !run_.updates_on_devices();
  absl::Status fits = attempt->Check(worker, request);
  fits.Update(run_.model_state.Check(request.report()));
  if (uploading && request.has_piece()) fits.Update(run_.model_state.Append(request.piece()));
  if (uploading && request.report().attempt() == attempt->id() && !run_.model_state.Whole()) {
    fits.Update(absl::DataLossError("its upload of the model was incomplete"));
  }
  if (!fits.ok()) return members_.Dismiss(worker, fits);

  if (request.has_predictions()) attempt->Add(request.predictions());
  if (request.has_report()) run_.StopOnError(attempt->Add(worker, request.report()));
  if (request.has_wait()) run_.StopOnError(attempt->Add(worker, request.wait()));
  if (!request.has_counts()) return;
  const auto added = attempt->Add(worker, request.counts());
  if (!added.ok()) return run_.StopOnError(added.status());
  if (const std::optional<v1::Counts>& sum = *added) {
    for (const Attempt::Share& share : attempt->shares()) {
      *members_.ToWorker(share.worker).mutable_counts() = *sum;
    }
  }
}

void Dispatcher::OnAnswer(MemberId shard, const v1::ServeRequest& request) {
  for (Attempt& attempt : attempts_) {
    if (request.has_updated()) attempt.Add(shard, request.updated());
    if (!request.has_summed()) continue;
    const std::optional<double> norm = attempt.Add(shard, request.summed());
    if (!norm || !std::isfinite(*norm) || attempt.deferred()) continue;
    for (const MemberId id : members_.ShardsInUse()) {
      v1::Clip& clip = *run_.out.ToShard(id).mutable_clip();
      clip.set_attempt(attempt.id());
      clip.set_scale(ClipScale(run_.job.clip_grad_norm(), *norm));
    }
  }
}

void Dispatcher::DropAttemptOf(MemberId worker) {
  if (const Attempt* attempt = AttemptOf(worker)) Drop(*attempt);
}

void Dispatcher::DropAll() {
  while (!attempts_.empty()) Drop(attempts_.front());
}

void Dispatcher::Drop(const Attempt& open) {
  const Attempt attempt = Remove(open);
  for (const MemberId id : attempt.Workers()) {
    if (!members_.workers.contains(id)) continue;
    members_.ToWorker(id).mutable_drop()->set_attempt(attempt.id());
  }
  if (!attempt.deferred()) {
    for (const auto& [id, shard] : members_.shards) {
      run_.out.ToShard(id).mutable_drop()->set_attempt(attempt.id());
    }
  }
  on_dropped_(attempt);
}

std::optional<Attempt> Dispatcher::TakeCompleted() {
  const Attempt* current = Current();
  return current == nullptr ? std::nullopt : TakeCompleted(current->id());
}

std::optional<Attempt> Dispatcher::TakeCompleted(uint64_t id) {
  const auto found = std::ranges::find(attempts_, id, &Attempt::id);
  if (found == attempts_.end() || !found->Complete()) return std::nullopt;
  time_per_step_[found->kind()] = (run_.now - std::exchange(run_.moved_at, run_.now)) /
                                  std::max(found->inputs().local_steps, 1);
  return Remove(*found);
}

Attempt Dispatcher::Remove(const Attempt& attempt) {
  const auto found = std::ranges::find(attempts_, attempt.id(), &Attempt::id);
  Attempt removed = std::move(*found);
  attempts_.erase(found);
  return removed;
}

Attempt* Dispatcher::Current() {
  const auto found = std::ranges::find(attempts_, false, &Attempt::deferred);
  return found == attempts_.end() ? nullptr : &*found;
}

Attempt* Dispatcher::AttemptOf(MemberId worker) {
  const auto found =
      std::ranges::find_if(attempts_, [&](const Attempt& one) { return one.Involves(worker); });
  return found == attempts_.end() ? nullptr : &*found;
}

}  // namespace gradsum
