#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "common/step/loss_scale.h"
#include "gradsum/v1/coordinator.pb.h"
#include "gradsum/v1/status.pb.h"
#include "server/coordinator/attempt.h"
#include "server/coordinator/batch_ledger.h"
#include "server/coordinator/checkpoint_policy.h"
#include "server/coordinator/commands.h"
#include "server/coordinator/count_guess.h"
#include "server/coordinator/kept_store.h"
#include "server/coordinator/plan.h"
#include "server/coordinator/roster.h"
#include "server/coordinator/run_identity.h"
#include "server/coordinator/skipped_steps.h"

namespace gradsum {

// Decides who computes which samples, adds up counts and metrics, and commits steps. Events go in
// and commands come out: it has no socket, clock, thread or tensor. Not thread-safe.
//
// The first workers to load define the model. The shards are set up for it, then the workers, and
// the shards get the weights from one worker or from a checkpoint. From then on one attempt is
// under way at a time. It is committed, skipped if it isn't finite, or dropped and tried again.
// In local mode an attempt is a round of several steps. In async mode each worker has an attempt of
// its own in flight, which becomes the one under way once the shards have its gradient.
//
// One Coordinator is one incarnation of the job. It outlives any worker, but not a shard.
class Coordinator {
 public:
  struct Options {
    int shards = 1;
    int min_workers = 1;
    // In floats.
    int64_t max_chunk_size = 1 << 16;
    uint64_t incarnation = 0;
    // How long a restarted job waits for min_workers. A stall is reported after twice as long.
    absl::Duration patience = absl::Seconds(15);
    // False where waiting for another worker would be in vain.
    bool others_may_join = true;
    // An earlier incarnation has trained.
    bool restarted = false;
    // Members are to send their spans.
    bool trace = false;
    RunIdentity identity;
  };

  Coordinator(v1::Job job, Options options, std::optional<StoredCheckpoint> resume = std::nullopt);

  Commands OnWorker(MemberId worker, const v1::WorkRequest& request);
  Commands OnShard(MemberId shard, const v1::ServeRequest& request);
  Commands OnDisconnect(MemberId member);
  // `now` is the time since this was made. Call it every so often.
  Commands OnTick(absl::Duration now);
  Commands OnCheckpointEnded(const absl::Status& status);

  // Saves what has been committed in a checkpoint, and then ends.
  Commands StopEarly(Parting parting);
  // Ends at once, unless it has ended already.
  Commands End(Parting parting);

  // Empty for one that is not in the job.
  std::string NameOf(MemberId member) const;

  // Where the job is and who is in it, without results or pace. In coordinator_status.cc.
  v1::JobStatus Status() const;

 private:
  enum class Phase : uint8_t { kGathering, kTraining, kSaving, kEnded };

  struct OpenCheckpoint {
    WriteCheckpoint write;
    // The shards that have yet to confirm their hold.
    std::set<MemberId> unheld;
  };

  // Who works: coordinator_workers.cc.
  void Welcome(MemberId id, const v1::WorkerHello& hello);
  void Admit(MemberId id, const v1::Description& description);
  void ChooseModel();
  absl::Status AdoptModel(v1::Description description);
  void SetUpWorkers();
  void OnWorkerFailure(MemberId id, const absl::Status& status);
  void OnRedo(MemberId id, const v1::Redo& redo);
  void RestartToTrain(MemberId id, const v1::Redo& redo);
  void Dismiss(MemberId id, const absl::Status& reason);
  void DropStuckMembers();
  void ReleaseLeavingWorkers();
  void RemoveWorker(MemberId id);

  // Who holds the weights: coordinator_shards.cc.
  void Welcome(MemberId id, const v1::ShardHello& hello);
  void SeatShards();
  v1::WorkerSetup WorkerSetup() const;
  void OnShardLeaving(MemberId id);
  void RemoveShard(MemberId id);

  // What they do next: coordinator_steps.cc.
  void Advance();
  bool MayBegin(const std::vector<MemberId>& workers);
  void BeginTraining(const std::vector<MemberId>& workers);
  void Finish();
  Attempt Open(Attempt::Kind kind, std::vector<Attempt::Share> shares, Attempt::Basis basis);
  void StartUpload(MemberId source);
  void StartScoring(MemberId worker);

  // Who gets which samples: coordinator_assignments.cc.
  // One for each of some workers' devices.
  using Deal = std::vector<v1::DeviceShare>;
  void StartEvaluation(const std::vector<MemberId>& workers);
  void StartStep(const std::vector<MemberId>& workers);
  void TryWeights(const std::vector<MemberId>& workers);
  // `deals` has one for each step.
  Attempt Assign(const std::vector<MemberId>& workers, int64_t batch,
                 const std::vector<Deal>& deals);
  std::vector<Attempt::Share> SharesOf(const std::vector<MemberId>& workers,
                                       const Deal& deal) const;
  std::string WhyTooLittleMemory(int64_t capacity) const;
  void OnTooLittleMemory(int64_t capacity);

  // Local mode: coordinator_rounds.cc.
  void StartRound(const std::vector<MemberId>& workers);
  Deal DealLocalStep(const std::vector<MemberId>& workers, int64_t step);

  // Async mode: coordinator_flights.cc.
  void DropStaleFlights();
  void StartFlights(std::vector<MemberId> workers);
  void StartFlight(MemberId id);
  void ApplyOldestFlight();
  void DropFlight(MemberId worker);
  void SayWhatToKeep();

  // What comes of it: coordinator_results.cc.
  void OnAnswer(MemberId worker, const v1::WorkRequest& request);
  void OnAnswer(MemberId shard, const v1::ServeRequest& request);
  // Null if the worker has no part in any.
  Attempt* AttemptOf(MemberId worker);
  void DropAttemptOf(MemberId worker);
  void DropAttempt();
  absl::Status FinishAttempt(Attempt& attempt);
  absl::Status FinishEvaluation(Attempt& attempt, Record record);
  absl::Status FinishStep(const Attempt& attempt, const v1::Report& report);
  void LogStep(Record record);
  void Rebalance(const Attempt& attempt);

  // What is saved: coordinator_checkpoints.cc.
  void FitToCheckpoint(const v1::Checkpoint& checkpoint, v1::Description& description);
  // Returns true if it has ended the wait for members.
  bool FinishWithoutMembers();
  void StartRestore(const StoredCheckpoint& stored);
  // Returns false if training has to wait for a checkpoint.
  bool TendCheckpoints(bool finished);
  void OnHeld(MemberId shard, int64_t number);
  void HoldOnShards(uint64_t version);
  v1::Position Position() const;
  v1::Job JobWithUnfrozen() const;

  // What the user is told: coordinator_notices.cc.
  std::string WhoIsMissing() const;
  void SayWhoIsMissing();
  void ReportStall();
  std::string Holdup() const;
  void SayWhatIsGivenUp(int64_t workers);
  void OnCheckProgress(MemberId worker, const v1::CheckProgress& progress);
  void ExplainOnce(const v1::Report& report);
  void PassOnWarnings(const std::string& prefix,
                      const google::protobuf::RepeatedPtrField<std::string>& warnings);
  void Say(std::string text) { commands_.emplace_back(Notice{std::move(text)}); }
  void Warn(std::string text) { commands_.emplace_back(Notice{std::move(text), true}); }
  void WarnOnce(const std::string& text);

  v1::JobStatus::State JobState() const;

  v1::WorkResponse& ToWorker(MemberId id);
  v1::ServeResponse& ToShard(MemberId id);
  void WindDown(Parting parting);
  void Stop(Parting parting);
  // Ends the handling of an event.
  Commands Flush();

  const v1::Job job_;
  const Options options_;
  const std::optional<StoredCheckpoint> resume_;
  // Only the final model is left to write.
  bool resumes_at_end_ = false;
  Phase phase_ = Phase::kGathering;
  bool finished_ = false;
  std::optional<Parting> winding_down_;
  Commands commands_;

  absl::Duration now_;
  // When the job last moved on, and how long it may now take before that is reported.
  absl::Duration moved_at_;
  absl::Duration stall_after_;
  // What the last attempt of each kind took for a step, and so what the newest may take in all.
  std::map<Attempt::Kind, absl::Duration> usual_time_;
  absl::Duration expected_time_;

  Roster roster_;
  int workers_seen_ = 0;
  bool restarted_;
  bool shards_set_up_ = false;
  bool anyone_leaving_ = false;
  int64_t host_blamed_at_ = -1;
  // Why a worker in the job's own folder was refused before any had defined the model.
  absl::Status refusal_;

  // Set together, by the first workers to load.
  std::optional<v1::Description> model_;
  v1::Partition partition_;
  int shards_in_use_ = 0;
  Plan plan_;
  int64_t evaluation_size_ = 0;

  std::optional<Attempt> attempt_;
  // By their worker.
  std::map<MemberId, Attempt> flights_;
  int64_t flights_started_ = 0;
  int64_t flights_too_stale_ = 0;
  uint64_t last_attempt_ = 0;
  // The committed weights; 0 until the shards have any.
  uint64_t version_ = 0;
  KeptStore kept_;
  // What the model's eval() did to it in the last evaluation, such as folding an adapter. Only the
  // final model has that, as it would after a plain loop.
  v1::Report eval_mode_changes_;
  // Job.unfrozen
  std::set<std::string> unfrozen_;
  int64_t steps_ = 0;
  BatchLedger batches_;
  bool evaluation_due_ = false;
  SkippedSteps skipped_;
  LossScale loss_scale_;
  CountGuess count_guess_;
  // An evaluation that still lacks the task's own metrics, and what they are computed from.
  std::optional<Record> unscored_;
  std::vector<std::shared_ptr<const v1::WorkResponse>> predictions_;

  // BatchNorm needs each device's share in one pass.
  bool one_pass_ = false;
  // The most devices that have taken a step together.
  size_t most_devices_ = 0;

  CheckpointPolicy checkpoints_;
  std::optional<OpenCheckpoint> checkpoint_;
  int64_t last_hold_ = 0;
  std::set<std::string> said_;
};

}  // namespace gradsum
