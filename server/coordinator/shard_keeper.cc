#include "server/coordinator/state_keeper.h"

namespace gradsum {
namespace {

// The shards hold the weights and the optimizer's state, and RunState::model_state the rest. Shards
// and workers learn of a commit when the next attempt names it as its base.
class ShardKeeper final : public StateKeeper {
 public:
  explicit ShardKeeper(const Scheduling& parts) : parts_(parts) {}

  bool Establish(const std::vector<MemberId>& ready, bool /*enough*/) override {
    run_.lineage = {};
    return FillShards(parts_, ready);
  }

  void CommitSteps(const Attempt& attempt, const v1::Report& total, std::vector<Record> records,
                   bool commits) override {
    for (Record& record : records) run_.out.Add(std::move(record));
    if (commits) run_.model_state.Commit(total, attempt.inputs().untrained);
  }

  void CommitEvaluation(Record record, const v1::Report& scored) override {
    run_.model_state.Commit(scored);
    run_.out.Add(std::move(record));
  }

  void BeginCheckpoint(WriteCheckpoint& write) override {
    write.untrained = run_.model_state.Snapshot();
    write.options.unchanged = run_.model_state.Unchanged();
    run_.model_state.AddAttributesTo(write.checkpoint);
  }

  void BeginFinalSave(SaveModel& save) override {
    v1::Report last;
    last.mutable_changes()->Swap(&save.changes);
    run_.model_state.Commit(last);
    save.untrained = run_.model_state.Snapshot();
  }

 private:
  const Scheduling parts_;
  RunState& run_ = parts_.run;
};

}  // namespace

std::unique_ptr<StateKeeper> MakeShardKeeper(const Scheduling& parts) {
  return std::make_unique<ShardKeeper>(parts);
}

bool FillShards(const Scheduling& parts, const std::vector<MemberId>& ready) {
  RunState& run = parts.run;
  if (run.version != 0) return true;
  if (run.resume && parts.members.ShardsReady()) {
    const uint64_t version = parts.dispatcher.Open(Attempt::Kind::kRestore).id();
    run.model_state = ModelStateStore(run.resume->checkpoint.model(), version);
    run.model_state.Restore(*run.resume);
    run.out.Add<IoRequest>(RestoreShards{version, parts.members.WorkerSetup()});
  } else if (!ready.empty()) {
    const uint64_t attempt =
        parts.dispatcher.Open(Attempt::Kind::kUpload, {{.worker = ready[0]}}).id();
    run.model_state = ModelStateStore(parts.members.workers.at(ready[0]).description, attempt);
    parts.members.ToWorker(ready[0]).mutable_upload()->set_attempt(attempt);
  }
  return false;
}

}  // namespace gradsum
