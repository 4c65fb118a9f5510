#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include <absl/status/statusor.h>

#include "gradsum/v1/step.pb.h"
#include "server/coordinator/commands.h"

namespace gradsum {

// Collects the answers to one attempt. Answers to another attempt, from a worker with no share,
// or given twice are ignored. Sums are taken in a fixed order, whatever the order of arrival.
class Attempt {
 public:
  enum class Kind : uint8_t { kUpload, kTrain, kEvaluate };

  // `workers` is in the order of their shares, which is that of their ids.
  Attempt(uint64_t id, Kind kind, std::vector<MemberId> workers, int shards);

  uint64_t id() const { return id_; }
  Kind kind() const { return kind_; }
  const std::vector<MemberId>& workers() const { return workers_; }
  bool Involves(MemberId worker) const;

  // Each returns the whole batch's figure, once, when the last answer is in.
  std::optional<v1::Counts> Add(MemberId worker, const v1::Counts& counts);
  std::optional<double> Add(MemberId shard, const v1::Summed& summed);

  void Add(MemberId worker, const v1::Report& report);
  void Add(MemberId shard, const v1::Updated& updated);

  // Every worker has reported, and every shard has updated or is not going to.
  bool Complete() const;

  absl::StatusOr<v1::Report> TotalReport() const;
  double GradientNorm() const;

 private:
  uint64_t id_;
  Kind kind_;
  std::vector<MemberId> workers_;
  size_t shards_;
  std::map<MemberId, v1::Counts> counts_;
  std::map<MemberId, v1::Report> reports_;
  std::map<MemberId, double> summed_;
  std::map<MemberId, double> updated_;
};

}  // namespace gradsum
