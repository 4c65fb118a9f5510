#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include <absl/status/statusor.h>

#include "common/step/exchange_table.h"
#include "gradsum/v1/step.pb.h"
#include "server/coordinator/commands.h"

namespace gradsum {

// Collects the answers to one attempt. Answers to another attempt, or from a worker with no share,
// are ignored, as is a second report. Sums are taken in a fixed order, whatever the order of
// arrival.
class Attempt {
 public:
  enum class Kind : uint8_t { kUpload, kTrain, kEvaluate, kScore };

  // `workers` is in the order of their shares, which is that of their ids.
  Attempt(uint64_t id, Kind kind, std::vector<MemberId> workers, int shards);

  uint64_t id() const { return id_; }
  Kind kind() const { return kind_; }
  const std::vector<MemberId>& workers() const { return workers_; }
  bool Involves(MemberId worker) const;

  // Each returns the whole batch's figure, once, when the last answer is in.
  absl::StatusOr<std::optional<v1::Exchange>> Add(MemberId worker, const v1::Exchange& exchange);
  std::optional<double> Add(MemberId shard, const v1::Summed& summed);

  absl::Status Add(MemberId worker, const v1::Report& report);
  void Add(const v1::Predictions& predictions);
  void Add(MemberId shard, const v1::Updated& updated);

  // Every worker has reported, and every shard has updated or is not going to.
  bool Complete() const;

  absl::StatusOr<v1::Report> TotalReport() const;
  double GradientNorm() const;
  // By their first sample.
  std::map<int64_t, v1::Predictions> TakePredictions() { return std::move(predictions_); }

 private:
  uint64_t id_;
  Kind kind_;
  std::vector<MemberId> workers_;
  size_t shards_;
  ExchangeTable exchanges_;
  std::map<int64_t, v1::Predictions> predictions_;
  std::map<MemberId, v1::Report> reports_;
  std::map<MemberId, double> summed_;
  std::map<MemberId, double> updated_;
};

}  // namespace gradsum
