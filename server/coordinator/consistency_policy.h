#pragma once

#include <vector>

#include <absl/status/statusor.h>

#include "server/coordinator/dispatcher.h"
#include "server/coordinator/share_planner.h"

namespace gradsum {

// The parts of a coordinator that give out work.
struct Scheduling {
  RunState& run;
  Membership& members;
  Dispatcher& dispatcher;
  SharePlanner& planner;
};

// A consistency mode: decides who trains on which batch when, and what a complete attempt counts
// for. Workers and shards don't know the mode. They follow their setup and their assignments.
class ConsistencyPolicy {
 public:
  struct Verdict {
    // One for each step that the attempt took. With none, its batches are given out again.
    std::vector<Record> steps;
    // If false, the steps are skipped.
    bool commits = false;
  };

  virtual ~ConsistencyPolicy() = default;

  // The fields of the shards' setup that depend on the mode.
  virtual v1::ShardSetup ShardSetup(const v1::Job& /*job*/) const { return {}; }
  // Whether every worker takes every step, and so could run the optimizer.
  virtual bool AllowsUpdateOnDevices() const { return false; }

  // Tells the user what to expect, when training begins.
  virtual void Explain(const Scheduling& parts, const std::vector<MemberId>& workers) const;

  // Gives out training work. It is called while no attempt is current, with the workers that are
  // free, of which there may be none.
  virtual void Schedule(const Scheduling& parts, std::vector<MemberId> workers) = 0;
  virtual void OnDropped(const Scheduling& /*parts*/, const Attempt& /*attempt*/) {}
  virtual absl::StatusOr<Verdict> Judge(RunState& run, const Attempt& attempt,
                                        const v1::Report& total) = 0;

  // A job that stops on skipped steps has bad samples, or weights that have diverged. This finds
  // out which, now or with an attempt, and tells SkippedSteps::NoteTrial. By default it guesses.
  virtual void TryWeights(const Scheduling& parts, const std::vector<MemberId>& workers);

 protected:
  // The verdict on an attempt whose workers pushed one step's gradient.
  static absl::StatusOr<Verdict> JudgeGradient(RunState& run, const Attempt& attempt,
                                               const v1::Report& total);
};

}  // namespace gradsum
