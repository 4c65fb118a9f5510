#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "gradsum/v1/coordinator.pb.h"
#include "server/coordinator/attempt.h"
#include "server/coordinator/commands.h"
#include "server/coordinator/kept_store.h"
#include "server/coordinator/loss_scale.h"
#include "server/coordinator/plan.h"
#include "server/coordinator/roster.h"

namespace gradsum {

// Decides who computes which samples, adds up counts and metrics, and commits steps. Events go in
// and commands come out: it has no socket, clock, thread or tensor. Not thread-safe.
//
// The first worker to load defines the model. The shards are set up for it, then the workers, and
// one worker uploads the starting weights. From then on one attempt is under way at a time. It is
// committed, skipped if it isn't finite, or dropped and tried again.
class Coordinator {
 public:
  struct Options {
    int shards = 1;
    int min_workers = 1;
    // In floats.
    int64_t max_chunk_size = 1 << 16;
  };

  // This many skipped steps in a row fail the job.
  static constexpr int kMaxSkips = 20;

  Coordinator(v1::Job job, Options options);

  Commands OnWorker(MemberId worker, const v1::WorkRequest& request);
  Commands OnShard(MemberId shard, const v1::ServeRequest& request);
  Commands OnDisconnect(MemberId member);

  // Ends the job, unless it has ended already.
  Commands End(const absl::Status& status);

  // Doesn't change after SaveModel.
  const KeptStore& kept() const { return kept_; }

 private:
  enum class Phase : uint8_t { kGathering, kTraining, kSaving, kEnded };

  // Who takes part: coordinator_members.cc.
  void Welcome(MemberId id, const v1::WorkerHello& hello);
  void Welcome(MemberId id, const v1::ShardHello& hello);
  void Admit(MemberId id, const v1::Description& description);
  absl::Status AdoptModel(const v1::Description& description);
  void SetUpShards();
  void SetUpWorkers();
  v1::WorkerSetup WorkerSetup() const;
  void OnWorkerFailure(MemberId id, const absl::Status& status);
  void Dismiss(MemberId id, const absl::Status& reason);
  void RemoveWorker(MemberId id);
  void RemoveShard(MemberId id);
  void SayWhoIsAwaited();

  // What they do: coordinator_steps.cc.
  void Advance();
  void BeginTraining(const std::vector<MemberId>& workers);
  void StartUpload(MemberId source);
  void StartScoring(MemberId worker);
  void StartAttempt(const std::vector<MemberId>& workers);
  void OnAnswer(MemberId worker, const v1::WorkRequest& request);
  void OnAnswer(MemberId shard, const v1::ServeRequest& request);
  void DropAttempt();

  // What comes of it: coordinator_results.cc.
  absl::Status FinishAttempt(Attempt& attempt);
  absl::Status FinishEvaluation(Attempt& attempt, Record record);
  absl::Status FinishStep(const Attempt& attempt, const v1::Report& report, Record record);
  void ExplainOnce(const v1::Report& report);

  v1::WorkResponse& ToWorker(MemberId id);
  v1::ServeResponse& ToShard(MemberId id);
  void Say(std::string text) { commands_.emplace_back(Notice{std::move(text)}); }
  void Warn(std::string text) { commands_.emplace_back(Notice{std::move(text), true}); }
  void Stop(const absl::Status& status);
  // Ends the handling of an event.
  Commands Flush();

  const v1::Job job_;
  const Options options_;
  Phase phase_ = Phase::kGathering;
  Commands commands_;

  Roster roster_;
  int workers_seen_ = 0;
  bool shards_set_up_ = false;

  // Set together, by the first worker to load.
  std::optional<v1::Description> model_;
  v1::Partition partition_;
  int shards_in_use_ = 0;
  Plan plan_;
  int64_t evaluation_size_ = 0;

  std::optional<Attempt> attempt_;
  uint64_t last_attempt_ = 0;
  // The committed weights; 0 before the upload.
  uint64_t version_ = 0;
  KeptStore kept_;
  int64_t steps_ = 0;
  bool evaluation_due_ = false;
  int skips_in_a_row_ = 0;
  LossScale loss_scale_;
  // An evaluation that still lacks the task's own metrics, and what they are computed from.
  std::optional<Record> unscored_;
  std::map<int64_t, v1::Predictions> predictions_;
  std::set<std::string> explained_;
};

}  // namespace gradsum
