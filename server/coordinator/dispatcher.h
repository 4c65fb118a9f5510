#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>

#include "server/coordinator/attempt.h"
#include "server/coordinator/membership.h"

namespace gradsum {

// Opens attempts, gives workers their shares, and passes the members' answers on. Any number of
// attempts may be deferred, but only one other is open at a time: the current one.
class Dispatcher {
 public:
  // What some workers are to compute.
  struct Work {
    Attempt::Kind kind = Attempt::Kind::kTrain;
    int64_t batch = 0;
    // One for each of the workers' devices.
    std::vector<v1::DeviceShare> shares;
    int local_steps = 0;
    bool deferred = false;
    // The fields that all workers' assignments start from.
    v1::Assignment common;
  };
  // Adds to one worker's share and assignment. Its devices begin at `first` in Work::shares.
  using Extend = absl::FunctionRef<void(Attempt::Share&, v1::Assignment&, size_t first)>;

  Dispatcher(RunState& run, Membership& members, std::function<void(const Attempt&)> on_dropped)
      : run_(run), members_(members), on_dropped_(std::move(on_dropped)) {}

  Attempt& Open(Attempt::Kind kind, std::vector<Attempt::Share> shares = {},
                Attempt::Inputs inputs = {});
  // Workers whose devices have no samples are left out.
  Attempt& Assign(
      const std::vector<MemberId>& workers, Work work, Extend extend = [](auto&, auto&, size_t) {});
  // Makes a deferred attempt the current one.
  void Resume(Attempt& attempt) { attempt.Resume(++last_attempt_); }

  void OnAnswer(MemberId worker, const v1::WorkRequest& request);
  void OnAnswer(MemberId shard, const v1::ServeRequest& request);

  void DropAttemptOf(MemberId worker);
  void DropAll();
  // Removes the current attempt if all of its answers are in.
  std::optional<Attempt> TakeCompleted();
  std::optional<Attempt> TakeCompleted(uint64_t id);

  // Oldest first.
  std::list<Attempt>& attempts() { return attempts_; }
  // Both are null if there is none.
  Attempt* Current();
  Attempt* AttemptOf(MemberId worker);

  uint64_t last_attempt() const { return last_attempt_; }
  // How long the newest attempt should take, judging by the last one of its kind.
  absl::Duration expected_time() const { return expected_time_; }

 private:
  Attempt Remove(const Attempt& attempt);
  void Drop(const Attempt& open);

  RunState& run_;
  Membership& members_;
  const std::function<void(const Attempt&)> on_dropped_;
  std::list<Attempt> attempts_;
  uint64_t last_attempt_ = 0;
  std::map<Attempt::Kind, absl::Duration> time_per_step_;
  absl::Duration expected_time_;
};

}  // namespace gradsum
