#include "server/coordinator/attempt.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include "common/base/status.h"
#include "common/protocol/tally.h"
#include "server/metrics/step_record.h"

namespace gradsum {

Attempt::Attempt(uint64_t id, Kind kind, std::vector<Share> shares, std::vector<MemberId> shards,
                 Inputs inputs)
    : id_(id),
      assigned_id_(id),
      inputs_(std::move(inputs)),
      kind_(kind),
      shares_(std::move(shares)),
      shards_(std::move(shards)),
      exchanges_(static_cast<int>(shares_.size())) {
  for (const Share& share : shares_) ranks_.emplace(share.worker, static_cast<int>(ranks_.size()));
}

std::vector<MemberId> Attempt::Workers() const {
  std::vector<MemberId> workers;
  workers.reserve(shares_.size() + followers_.size());
  for (const Share& share : shares_) workers.push_back(share.worker);
  for (const auto& [worker, has_sum] : followers_) workers.push_back(worker);
  return workers;
}

// A worker's devices send theirs in any order, but no sample has two.
bool Attempt::Fits(const Share& share, const v1::Predictions& some) const {
  if (some.values().empty() || some.first() < share.begin ||
      some.first() > share.end - some.values_size()) {
    return false;
  }
  const auto after = predictions_.lower_bound(some.first() + some.values_size());
  if (after == predictions_.begin()) return true;
  const v1::Predictions& before = std::prev(after)->second;
  return before.first() + before.values_size() <= some.first();
}

absl::Status Attempt::Check(MemberId worker, const v1::WorkRequest& answer) const {
  const bool is_in_step = answer.counts().attempt() == id_ || answer.wait().attempt() == id_;
  if (followers_.contains(worker)) {
    if (!is_in_step && answer.predictions().attempt() != id_) return absl::OkStatus();
    return absl::OutOfRangeError("it answered for samples that it wasn't given");
  }
  const int rank = ranks_.at(worker);
  const Share& share = shares_[rank];
  if (is_in_step && (kind_ != Kind::kTrain || share.report ||
                     (answer.has_counts() && exchanges_.AwaitsCounts(rank)))) {
    return absl::OutOfRangeError("it made an exchange out of turn");
  }
  if (answer.predictions().attempt() == id_ &&
      (kind_ != Kind::kEvaluate || !Fits(share, answer.predictions()))) {
    return absl::OutOfRangeError("it sent predictions for samples that it wasn't given");
  }
  const v1::Report& report = answer.report();
  if (report.attempt() != id_ || kind_ == Kind::kScore) return absl::OkStatus();
  if (report.samples() != share.samples) {
    return absl::OutOfRangeError(
        absl::StrCat("it reported ", report.samples(), " samples, but was given ", share.samples));
  }
  if (report.local_steps_size() != inputs_.local_steps ||
      std::ranges::any_of(report.local_steps(), [&](const v1::Report& step) {
        return step.samples() < 0 || step.samples() > share.samples;
      })) {
    return absl::OutOfRangeError("it reported other local steps than it was given");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<v1::Counts>> Attempt::Add(MemberId worker, const v1::Counts& counts) {
  if (counts.attempt() != id_) return std::nullopt;
  GRADSUM_ASSIGN_OR_RETURN(auto sum, exchanges_.Add(ranks_.at(worker), counts));
  if (sum) counts_exchanged_ = true;
  return sum;
}

std::optional<double> Attempt::Add(MemberId shard, const v1::Summed& summed) {
  if (summed.attempt() != id_ || !std::ranges::binary_search(shards_, shard) ||
      !summed_.emplace(shard, summed.squared_norm()).second || summed_.size() != shards_.size()) {
    return std::nullopt;
  }
  return GradientNorm();
}

absl::Status Attempt::Add(MemberId worker, const v1::Report& report) {
  if (followers_.contains(worker)) {
    if (report.attempt() == id_) followers_[worker] = true;
    return absl::OkStatus();
  }
  Share& share = shares_[ranks_.at(worker)];
  if (report.attempt() != id_ || share.report) return absl::OkStatus();
  share.report = report;
  ++reports_;
  return exchanges_.Finish(ranks_.at(worker), report.exchanges());
}

absl::Status Attempt::Add(MemberId worker, const v1::Wait& wait) {
  return wait.attempt() == id_ ? exchanges_.Note(ranks_.at(worker), wait) : absl::OkStatus();
}

void Attempt::Add(const v1::Predictions& predictions) {
  if (predictions.attempt() == id_) predictions_.emplace(predictions.first(), predictions);
}

void Attempt::Add(MemberId shard, const v1::Updated& updated) {
  if (updated.attempt() == id_ && std::ranges::binary_search(shards_, shard)) {
    updated_.emplace(shard, updated.squared_norm());
  }
}

bool Attempt::Complete() const {
  // A gradient that isn't finite is never clipped, so its shards never update.
  return reports_ == shares_.size() &&
         std::ranges::all_of(followers_, [](const auto& one) { return one.second; }) &&
         (updated_.size() == shards_.size() ||
          (summed_.size() == shards_.size() && !std::isfinite(GradientNorm())));
}

Attempt::Awaited Attempt::WhoIsAwaited() const {
  Awaited awaited;
  for (const Share& share : shares_) {
    if (!exchanges_.IsHeldUp(ranks_.at(share.worker))) awaited.members.push_back(share.worker);
  }
  if (!awaited.members.empty()) {
    const std::string open = exchanges_.OpenLabel();
    const char* kind = open == kGatherLabel ? "" : " (BatchNorm)";
    awaited.phase = open.empty() ? WorkersPhase() : absl::StrCat("on the way to ", open, kind);
    return awaited;
  }
  const bool summing = !summed_.empty() && summed_.size() < shards_.size();
  for (const MemberId shard : shards_) {
    if (!(summing ? summed_ : updated_).contains(shard)) awaited.members.push_back(shard);
  }
  awaited.phase = kind_ == Kind::kTrain ? "in the push and update" : "in taking the weights";
  if (!awaited.members.empty()) return awaited;
  for (const Share& share : shares_) {
    if (!share.report) awaited.members.push_back(share.worker);
  }
  for (const auto& [worker, has_sum] : followers_) {
    if (!has_sum) awaited.members.push_back(worker);
  }
  return awaited;
}

const char* Attempt::WorkersPhase() const {
  if (kind_ == Kind::kUpload) return "in the upload of the starting weights";
  if (kind_ == Kind::kEvaluate) return "in evaluation";
  if (kind_ == Kind::kScore) return "in the task's evaluate";
  if (inputs_.local_steps > 0) return "in a round of local steps";
  // With no exchange of counts, nothing marks the end of forward.
  if (shares_.size() == 1 || inputs_.assumes_counts) {
    return "in loading samples, forward or backward";
  }
  return counts_exchanged_ ? "in backward" : "in loading samples or forward";
}

absl::StatusOr<v1::Report> Attempt::TotalReport() const {
  v1::Report total;
  for (const Share& share : shares_) {
    if (share.report) GRADSUM_RETURN_IF_ERROR(AddReport(total, *share.report));
  }
  return total;
}

absl::StatusOr<std::vector<Record>> Attempt::Records() const {
  const bool is_round = inputs_.local_steps > 0;
  std::vector<Record> records;
  double earlier_seconds = 0;
  for (int step = 0; step < std::max(inputs_.local_steps, 1); ++step) {
    std::vector<const v1::Report*> reports;
    for (const Share& share : shares_) {
      if (!share.report) continue;
      reports.push_back(is_round ? &share.report->local_steps(step) : &*share.report);
    }
    GRADSUM_ASSIGN_OR_RETURN(Record record, StepRecord(reports));
    record.member = shares_.front().worker;
    record.round_goes_on = step + 1 < inputs_.local_steps;
    record.earlier_seconds = earlier_seconds;
    earlier_seconds += record.seconds.Total();
    records.push_back(std::move(record));
  }
  Record& last = records.back();
  if (!is_round) last.grad_norm = GradientNorm();
  // Unsigned, so that no report can make it overflow.
  uint64_t bytes = 0;
  for (const Share& share : shares_) bytes += share.report ? share.report->bytes_sent() : 0;
  last.bytes_sent = static_cast<int64_t>(bytes);
  return records;
}

double Attempt::GradientNorm() const {
  if (inputs_.keeps_gradient) return shares_[0].report.value_or(v1::Report()).grad_norm();
  double squared = 0;
  for (const auto& [shard, part] : summed_.empty() ? updated_ : summed_) squared += part;
  return std::sqrt(squared);
}

}  // namespace gradsum
