#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/protocol/exchange_table.h"
#include "gradsum/v1/step.pb.h"
#include "server/coordinator/commands.h"

namespace gradsum {

// Collects the answers to one attempt. Answers to another attempt, or from a member with no part
// in it, are ignored, as is a second report. Sums are taken in a fixed order, whatever the order of
// arrival.
class Attempt {
 public:
  enum class Kind : uint8_t { kUpload, kRestore, kTrain, kEvaluate, kScore };

  struct Share {
    MemberId worker = 0;
    // The samples that the share covers, and how many each device has. In a round of local steps,
    // these are the first step's.
    int64_t begin = 0;
    int64_t end = 0;
    std::vector<int64_t> device_samples;
    // The samples of all steps.
    int64_t samples = 0;

    std::optional<v1::Report> report;
  };

  // What the attempt starts from.
  struct Inputs {
    int64_t batch = 0;
    uint64_t version = 0;
    // How many steps had been taken.
    int64_t steps = 0;
    double loss_scale = 0;
    // How many batches each worker steps through by itself, or 0.
    int local_steps = 0;
    // The devices were given the counts, and so don't exchange them.
    bool assumes_counts = false;
    // Its one worker pushes nothing.
    bool keeps_gradient = false;
    // Set if other attempts may commit first: the tensors that this attempt's changes are based on.
    UntrainedBytes untrained;
  };

  struct Awaited {
    std::vector<MemberId> members;
    // Such as "in forward".
    std::string phase;
  };

  // `shards` are those that must answer.
  Attempt(uint64_t id, Kind kind, std::vector<Share> shares, std::vector<MemberId> shards,
          Inputs inputs);

  uint64_t id() const { return id_; }
  // The attempt number that the workers were given.
  uint64_t assigned_id() const { return assigned_id_; }
  const Inputs& inputs() const { return inputs_; }
  Kind kind() const { return kind_; }
  const std::vector<Share>& shares() const { return shares_; }
  bool Involves(MemberId worker) const {
    return ranks_.contains(worker) || followers_.contains(worker);
  }

  // A follower has no samples. It only pulls the sum, and reports once it has it.
  void AddFollower(MemberId worker) { followers_[worker] = false; }
  // Those with shares, and then the followers.
  std::vector<MemberId> Workers() const;

  // The shards set a deferred attempt's gradient aside, while other attempts commit.
  bool deferred() const { return deferred_; }
  void Defer() { deferred_ = true; }
  // Ends the deferral. The attempt needs a new number, since versions are numbered upwards.
  void Resume(uint64_t id) {
    id_ = id;
    deferred_ = false;
  }

  // Whether an answer fits the share that an involved worker was given. Check before adding.
  absl::Status Check(MemberId worker, const v1::WorkRequest& answer) const;

  // Each returns the whole batch's figure, once, when the last answer is in.
  absl::StatusOr<std::optional<v1::Counts>> Add(MemberId worker, const v1::Counts& counts);
  std::optional<double> Add(MemberId shard, const v1::Summed& summed);

  absl::Status Add(MemberId worker, const v1::Report& report);
  absl::Status Add(MemberId worker, const v1::Wait& wait);
  void Add(const v1::Predictions& predictions);
  void Add(MemberId shard, const v1::Updated& updated);

  // Every worker has reported, and every shard has the gradient.
  bool Arrived() const { return reports_ == shares_.size() && summed_.size() == shards_.size(); }
  // Every worker has reported, and every shard has updated or is not going to.
  bool Complete() const;
  // The members that the others are waiting for.
  Awaited WhoIsAwaited() const;

  absl::StatusOr<v1::Report> TotalReport() const;
  // One for each of its training steps, with what the answers say. `lr` is only the factor.
  absl::StatusOr<std::vector<Record>> Records() const;
  double GradientNorm() const;
  // By their first sample.
  std::map<int64_t, v1::Predictions> TakePredictions() { return std::move(predictions_); }

 private:
  bool Fits(const Share& share, const v1::Predictions& some) const;
  const char* WorkersPhase() const;

  uint64_t id_;
  uint64_t assigned_id_;
  Inputs inputs_;
  Kind kind_;
  std::vector<Share> shares_;
  std::map<MemberId, int> ranks_;
  // Whether each has reported.
  std::map<MemberId, bool> followers_;
  std::vector<MemberId> shards_;
  ExchangeTable exchanges_;
  bool counts_exchanged_ = false;
  bool deferred_ = false;
  size_t reports_ = 0;
  std::map<int64_t, v1::Predictions> predictions_;
  std::map<MemberId, double> summed_;
  std::map<MemberId, double> updated_;
};

}  // namespace gradsum
