#include <algorithm>
#include <bit>

#include "common/protocol/tally.h"
#include "server/coordinator/snapshot_transfer.h"
#include "server/coordinator/state_holders.h"
#include "server/coordinator/state_keeper.h"
#include "server/coordinator/state_offers.h"

namespace gradsum {
namespace {

// A comparison waits for a GPU, so after the first steps it is rare.
bool ComparesAfter(int64_t steps) {
  return std::has_single_bit(static_cast<uint64_t>(steps)) || steps % 64 == 0;
}

void AddCollected(const v1::Report& total, v1::Commit& commit) {
  *commit.mutable_collected() = total.collected();
  for (const v1::Term& term : total.metrics()) {
    if (!term.name().starts_with(kCollectedPrefix)) continue;
    (*commit.mutable_collected_numbers())[term.name()] = TermValue(term, total);
  }
}

// How long unlike devices may drift, if no checkpoint comes first.
constexpr int64_t kStepsBetweenRealignments = 1024;

// Every worker holds the whole state, apart from tables. One transfer at a time copies it: to or
// from a checkpoint, to workers that lack it, or over that of workers which have drifted.
class WorkerKeeper final : public StateKeeper {
 public:
  WorkerKeeper(const Scheduling& parts, Checkpointer& checkpointer)
      : parts_(parts), checkpointer_(checkpointer) {
    if (!run_.resume) return;
    const auto& hashes = run_.resume->checkpoint.model().untrained_hashes();
    hashes_on_disk_.assign(hashes.begin(), hashes.end());
  }

  bool Establish(const std::vector<MemberId>& ready, bool enough) override {
    const bool has_tables = !run_.partition.schema().tables().empty();
    if (has_tables && !FillShards(parts_, ready)) return false;
    if (run_.version == 0) {
      // The shards need nothing, so the attempt is complete as it opens.
      run_.version = parts_.dispatcher.Open(Attempt::Kind::kRestore).id();
      parts_.dispatcher.TakeCompleted();
      run_.model_state = ModelStateStore(run_.model.value_or(v1::Description()), run_.version);
    }
    if (transfer_ || !enough) return false;
    if (holders_.Source()) return true;
    if (offers_.AreWorthWaitingFor()) return false;

    // The newest state is on workers, in the checkpoint, or else what the first worker has built.
    const std::optional<v1::HeldState> newest = offers_.Newest();
    run_.lineage = {has_tables ? 0 : run_.options.incarnation};
    if (newest) {
      Adopt(*newest);
    } else if (run_.resume) {
      CopyToWorkers(kDisk, ready);
      run_.out.Add<IoRequest>(RestoreWorkers{});
    } else {
      members_.workers.at(ready[0]).holds_state = is_new_ = realigns_ = true;
    }
    return !transfer_;
  }

  std::vector<std::string> RecoveredRecords() override { return std::move(recovered_records_); }

  void CommitSteps(const Attempt& attempt, const v1::Report& total, std::vector<Record> records,
                   bool commits) override {
    v1::Commit commit;
    if (commits) {
      for (auto& [id, worker] : members_.workers) worker.holds_state &= attempt.Involves(id);
      commit.set_kind(v1::Commit::KIND_STEP);
      v1::TrainingProgress& before = *commit.mutable_before() = run_.Progress();
      before.set_steps_done(run_.steps - 1);
      before.set_epochs_done(run_.plan.EpochsDone(run_.steps - 1));
      *commit.mutable_changes() = total.changes();
      AddCollected(total, commit);
      commit.set_samples(total.samples());
      commit.set_attempt(attempt.id());
      commit.set_grad_norm(attempt.GradientNorm());
      commit.set_keeps_gradient(attempt.inputs().keeps_gradient);
      commit.set_used(total.used());
      commit.set_lr_factor(total.lr_factor());
      commit.set_compares(ComparesAfter(run_.steps));
    }
    if (run_.steps % kStepsBetweenRealignments == 0) realigns_ |= holders_.drift().has_drifted;
    has_handed_over_ = false;
    holders_.Commit(std::move(commit), std::move(records.front()));
  }

  void CommitEvaluation(Record record, const v1::Report& scored) override {
    v1::Commit commit;
    commit.set_kind(v1::Commit::KIND_EVALUATION);
    *commit.mutable_changes() = scored.changes();
    *commit.mutable_collected() = scored.collected();
    commit.set_compares(true);
    has_handed_over_ = false;
    holders_.Commit(std::move(commit), std::move(record));
  }

  bool Settle() override {
    if (!holders_.Conclude() || (transfer_ && !transfer_->is_to_disk())) return false;
    const std::optional<MemberId> source = holders_.Source();
    if (!source) {
      run_.RequestStop(
          {absl::CancelledError("no worker that holds the run's state is left"), true});
      return true;
    }
    // A new model gets no name, and so can't be offered again, until all devices agree on it.
    if (!run_.stopping && std::exchange(is_new_, false) && BringOthersInLine(*source)) return false;
    // Workers learn the name of a state that is new to them from a commit.
    if (!run_.stopping && !is_named_) {
      is_named_ = true;
      holders_.Compare();
      return false;
    }
    if (!run_.stopping && !transfer_ && BringOthersInLine(*source)) return false;
    if (members_.workers.at(*source).leaving && !std::exchange(has_handed_over_, true) &&
        !checkpointer_.HasLatest()) {
      run_.out.Say("the last worker is leaving, so the job saves a checkpoint of its state");
      checkpointer_.Demand();
    }
    return true;
  }

  bool CanWork(const WorkerInfo& worker) const override { return worker.holds_state; }

  bool Needs(MemberId worker) const override {
    if (members_.workers.at(worker).owes_update) return true;
    if (transfer_ && transfer_->source() == worker) return true;
    if (holders_.Source() != worker || run_.phase == RunState::Phase::kGathering) return false;
    return !checkpointer_.HasLatest() && (!has_handed_over_ || checkpointer_.is_pending());
  }

  bool IsLost() const override { return !holders_.Source(); }

  // A job that is stopping may have workers that no longer answer.
  bool PrepareSave() override {
    const std::optional<MemberId> source = holders_.Source();
    if (transfer_) return false;
    if (holders_.are_compared() || run_.stopping || !source ||
        !members_.workers.at(*source).failure.ok()) {
      return true;
    }
    holders_.Compare();
    return false;
  }

  void BeginCheckpoint(WriteCheckpoint& /*write*/) override {
    CopyToDisk(/*model_only=*/false);
    realigns_ |= holders_.drift().has_drifted;
  }

  void BeginFinalSave(SaveModel& /*save*/) override {}
  void SendModel() override { CopyToDisk(/*model_only=*/true); }

  void OnCheckpointEnded(const absl::Status& status) override {
    if (status.ok()) hashes_on_disk_ = hashes_sent_to_disk_;
    // Its source is gone, but another worker may have the state.
    if (absl::IsCancelled(status) && !IsLost()) checkpointer_.Demand();
  }

  bool OnMessage(MemberId from, const v1::WorkRequest& message) override {
    if (message.has_committed()) {
      holders_.OnCommitted(from, message.committed());
      return true;
    }
    if (!message.has_snapshot_part() && !message.has_snapshot_taken()) return false;
    if (!transfer_) return true;
    transfer_->OnTaken(from, message.snapshot_taken());
    const absl::Status status = transfer_->OnPart(from, message.snapshot_part());
    if (!status.ok()) from == kDisk ? run_.StopOnError(status) : members_.Dismiss(from, status);
    EndTransfer();
    return true;
  }

  // An update that has failed may have been made in part. Such a state is never saved.
  void OnWorkerFailed(MemberId worker) override {
    WorkerInfo& info = members_.workers.at(worker);
    if (std::exchange(info.owes_update, false)) info.holds_state = false;
    if (!transfer_ || transfer_->is_to_disk()) return;
    transfer_->OnGone(worker);
    EndTransfer();
  }

  void OnWorkerRemoved(MemberId worker) override {
    if (transfer_) transfer_->OnGone(worker);
    EndTransfer();
  }

 private:
  void Adopt(const v1::HeldState& state) {
    run_.MoveTo(state.position());
    checkpointer_.MoveTo(state.position());
    run_.lineage.adopted = state.id();
    holders_.ContinueFrom(state.id());
    recovered_records_.assign(state.records().begin(), state.records().end());
    for (auto& [id, worker] : members_.workers) {
      worker.holds_state = worker.offer && worker.state == WorkerInfo::State::kReady &&
                           worker.offer->id().number() == state.id().number();
    }
    run_.out.Say(absl::StrCat("going on from step ", run_.steps, ", which ",
                              members_.NamesOf(holders_.All()), " held"));
  }

  // Returns true if that takes a transfer. Where devices are unlike, all get the same snapshot, so
  // that those of one kind stay equal.
  bool BringOthersInLine(MemberId source) {
    std::vector<MemberId> receivers = members_.ReadyWorkers();
    const auto holds = [&](MemberId id) { return members_.workers.at(id).holds_state; };
    if (!realigns_ && std::ranges::all_of(receivers, holds)) return false;
    const bool to_all = realigns_ || holders_.drift().has_unlike_devices;
    std::erase_if(receivers, [&](MemberId id) {
      return to_all ? id == source && members_.workers.at(id).devices.size() == 1 : holds(id);
    });
    if (receivers.empty()) return realigns_ = false;
    // If the server dies meanwhile, the next must tell those that have it from those that don't.
    if (to_all) holders_.Renumber();
    CopyToWorkers(source, receivers);
    return true;
  }

  void CopyToWorkers(MemberId source, const std::vector<MemberId>& receivers) {
    v1::SnapshotRequest request;
    request.set_transfer(++last_transfer_);
    auto& known = *request.mutable_known_hashes() =
        members_.workers.at(receivers[0]).description.untrained_hashes();
    for (const MemberId id : receivers) {
      const auto& own = members_.workers.at(id).description.untrained_hashes();
      for (int i = 0; i < known.size(); ++i) {
        if (i >= own.size() || own[i] != known[i]) known[i] = 0;
      }
    }
    transfer_.emplace(run_, members_, request, source, receivers, holders_.State());
    transfer_began_at_ = run_.options.wall_clock();
  }

  void CopyToDisk(bool model_only) {
    constexpr MemberId kNobody = -1;
    v1::SnapshotRequest request;
    request.set_transfer(++last_transfer_);
    request.mutable_known_hashes()->Assign(hashes_on_disk_.begin(), hashes_on_disk_.end());
    request.set_model_only(model_only);
    transfer_.emplace(run_, members_, request, holders_.Source().value_or(kNobody),
                      std::vector<MemberId>{kDisk}, v1::HeldState());
    EndTransfer();
  }

  // Does nothing unless there is one that has ended.
  void EndTransfer() {
    if (!transfer_ || !transfer_->outcome()) return;
    const SnapshotTransfer ended = *std::move(transfer_);
    transfer_.reset();
    const absl::Status outcome = ended.outcome().value_or(absl::OkStatus());
    if (ended.is_to_disk()) hashes_sent_to_disk_ = ended.hashes();
    if (outcome.ok() && !ended.is_to_disk()) return Welcome(ended);
    if (outcome.ok() || absl::IsCancelled(outcome)) return;
    if (ended.source() == kDisk) return run_.StopOnError(outcome);
    if (!members_.workers.contains(ended.source())) return;
    members_.workers.at(ended.source()).holds_state = false;
    members_.OnFailure(ended.source(), outcome);
  }

  void Welcome(const SnapshotTransfer& ended) {
    std::vector<MemberId> joiners;
    const std::vector<MemberId> receivers = ended.Receivers();
    for (const MemberId id : receivers) {
      WorkerInfo& worker = members_.workers.at(id);
      if (!std::exchange(worker.holds_state, true)) joiners.push_back(id);
      worker.description.mutable_untrained_hashes()->Assign(ended.hashes().begin(),
                                                            ended.hashes().end());
    }
    // A worker that is leaving was left out, and may not be like the others.
    if (std::exchange(realigns_, false) || holders_.drift().has_unlike_devices) {
      for (auto& [id, worker] : members_.workers) {
        worker.holds_state &= !worker.leaving || std::ranges::count(receivers, id) > 0;
      }
    }
    is_named_ = false;
    if (joiners.empty() || run_.steps == 0 || ended.source() == kDisk) return;
    const absl::Duration pause = run_.options.wall_clock() - transfer_began_at_;
    run_.out.Say(absl::StrCat("copied the state after step ", run_.steps, " to ",
                              members_.NamesOf(joiners), " in ",
                              absl::FormatDuration(absl::Ceil(pause, absl::Milliseconds(1)))));
  }

  const Scheduling parts_;
  RunState& run_ = parts_.run;
  Membership& members_ = parts_.members;
  Checkpointer& checkpointer_;
  StateOffers offers_{run_, members_};
  StateHolders holders_{run_, members_, checkpointer_};
  std::vector<std::string> recovered_records_;

  // The holder has only just built its model, and its devices may not agree on it.
  bool is_new_ = false;
  bool is_named_ = false;
  bool realigns_ = false;
  // The latest state has had its chance of a checkpoint from a last worker that is leaving.
  bool has_handed_over_ = false;

  std::optional<SnapshotTransfer> transfer_;
  uint64_t last_transfer_ = 0;
  absl::Time transfer_began_at_;
  // Of the untrained tensors that the disk's side has kept, and of those that it was last sent.
  std::vector<uint64_t> hashes_on_disk_;
  std::vector<uint64_t> hashes_sent_to_disk_;
};

}  // namespace

std::unique_ptr<StateKeeper> MakeWorkerKeeper(const Scheduling& parts, Checkpointer& checkpointer) {
  return std::make_unique<WorkerKeeper>(parts, checkpointer);
}

}  // namespace gradsum
