#include "server/coordinator/attempt.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/base/status.h"
#include "common/step/tally.h"

namespace gradsum {

Attempt::Attempt(uint64_t id, Kind kind, std::vector<MemberId> workers, int shards)
    : id_(id),
      kind_(kind),
      workers_(std::move(workers)),
      shards_(kind == Kind::kUpload || kind == Kind::kTrain ? shards : 0),
      exchanges_(static_cast<int>(workers_.size())) {}

bool Attempt::Involves(MemberId worker) const {
  return std::ranges::binary_search(workers_, worker);
}

absl::StatusOr<std::optional<v1::Exchange>> Attempt::Add(MemberId worker,
                                                         const v1::Exchange& exchange) {
  if (exchange.attempt() != id_ || !Involves(worker)) return std::nullopt;
  const auto share = std::ranges::lower_bound(workers_, worker) - workers_.begin();
  return exchanges_.Add(static_cast<int>(share), exchange);
}

std::optional<double> Attempt::Add(MemberId shard, const v1::Summed& summed) {
  if (summed.attempt() != id_ || !summed_.emplace(shard, summed.squared_norm()).second ||
      summed_.size() != shards_) {
    return std::nullopt;
  }
  return GradientNorm();
}

absl::Status Attempt::Add(MemberId worker, const v1::Report& report) {
  if (report.attempt() != id_ || !Involves(worker)) return absl::OkStatus();
  reports_.emplace(worker, report);
  return exchanges_.Finish();
}

void Attempt::Add(const v1::Predictions& predictions) {
  if (predictions.attempt() == id_) predictions_.emplace(predictions.first(), predictions);
}

void Attempt::Add(MemberId shard, const v1::Updated& updated) {
  if (updated.attempt() == id_) updated_.emplace(shard, updated.squared_norm());
}

bool Attempt::Complete() const {
  // A gradient that isn't finite is never clipped, so its shards never update.
  return reports_.size() == workers_.size() &&
         (updated_.size() == shards_ ||
          (summed_.size() == shards_ && !std::isfinite(GradientNorm())));
}

absl::StatusOr<v1::Report> Attempt::TotalReport() const {
  v1::Report total;
  for (const auto& [worker, share] : reports_) GRADSUM_RETURN_IF_ERROR(AddReport(total, share));
  return total;
}

double Attempt::GradientNorm() const {
  double squared = 0;
  for (const auto& [shard, part] : summed_.empty() ? updated_ : summed_) squared += part;
  return std::sqrt(squared);
}

}  // namespace gradsum
