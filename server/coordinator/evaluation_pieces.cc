#include "server/coordinator/evaluation_pieces.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "common/base/status.h"
#include "common/protocol/shares.h"
#include "common/protocol/tally.h"

namespace gradsum {
namespace {

// A piece costs a round trip and one pass that isn't prefetched, so each device makes at least this
// many passes in it.
constexpr int64_t kFewestPasses = 32;
constexpr int64_t kMostPiecesOfAShare = 16;

}  // namespace

EvaluationPieces::EvaluationPieces(const Scheduling& parts, const std::vector<MemberId>& workers)
    : parts_(parts) {
  const RunState& run = parts.run;
  const v1::Range set =
      EvaluationSet(run.job, run.evaluation_size, run.model && run.model->evaluates_whole_batches(),
                    run.model && run.model->gathers());
  known_to_fit_ =
      (SizeOf(run.plan.Batch(0)) - 1) / std::ssize(parts.members.DevicesOf(workers)) + 1;
  const std::vector<v1::DeviceShare> shares =
      parts.planner.Among(workers).ForEvaluation(set, run.plan.Batch(run.steps), known_to_fit_);
  auto device = shares.begin();
  int64_t end = 0;
  for (const MemberId worker : workers) {
    const int64_t begin = end;
    const auto first = device;
    for (size_t n = parts.members.workers.at(worker).devices.size(); n > 0; --n, ++device) {
      end += UnitsOf(device->range());
    }
    if (end == begin) break;
    next_[worker].assign(first, device);
    CutShare(worker, Slice(set, begin, end));
  }
}

void EvaluationPieces::CutShare(MemberId worker, const v1::Range& share) {
  const int64_t passes = share.groups() > 0 ? share.groups() : SizeOf(share) / known_to_fit_;
  const int64_t devices = std::ssize(parts_.members.workers.at(worker).devices);
  const auto count = std::clamp<int64_t>(passes / devices / kFewestPasses, 1, kMostPiecesOfAShare);
  for (int64_t i = 0; i < count; ++i) {
    waiting_[worker].push_back(pieces_.size());
    pieces_.push_back({.range = ShareOf(share, count, i)});
  }
}

void EvaluationPieces::HandOut(std::vector<MemberId> workers) {
  if (waiting_.empty()) return;
  std::set<MemberId> busy;
  for (const Attempt& attempt : parts_.dispatcher.attempts()) {
    for (const Attempt::Share& share : attempt.shares()) busy.insert(share.worker);
  }
  std::erase_if(workers, [&](MemberId id) { return busy.contains(id); });
  // So that no worker takes a piece whose own worker is free.
  std::ranges::stable_partition(workers, [&](MemberId id) { return waiting_.contains(id); });
  for (const MemberId worker : workers) {
    const auto queue = waiting_.contains(worker) ? waiting_.find(worker) : QueueToShare();
    if (queue == waiting_.end()) return;
    Start(worker, queue);
  }
}

EvaluationPieces::Queues::iterator EvaluationPieces::QueueToShare() {
  auto longest = waiting_.end();
  for (auto queue = waiting_.begin(); queue != waiting_.end(); ++queue) {
    const auto owner = parts_.members.workers.find(queue->first);
    const bool is_gone = owner == parts_.members.workers.end() || owner->second.leaving;
    if (parts_.run.job.deterministic() && !is_gone) continue;
    if (longest == waiting_.end() || queue->second.size() > longest->second.size()) longest = queue;
  }
  return longest;
}

void EvaluationPieces::Start(MemberId worker, Queues::iterator queue) {
  const size_t index = queue->second.front();
  queue->second.pop_front();
  if (queue->second.empty()) waiting_.erase(queue);
  Piece& piece = pieces_[index];
  piece.worker = worker;

  std::vector<v1::DeviceShare> shares =
      parts_.planner.Among({worker}).ForEvaluation(piece.range, {}, known_to_fit_);
  const std::vector<v1::DeviceShare>& next = next_[worker];
  // Only the worker's last piece prefetches for training.
  for (size_t i = 0; i < next.size() && !waiting_.contains(worker); ++i) {
    *shares[i].mutable_next() = next[i].next();
  }
  // A device checks that its samples can be split off only if it knows that others have a share.
  const auto count_all_shares = [&](Attempt::Share&, v1::Assignment& assignment, size_t) {
    assignment.set_shares(static_cast<int>(next_.size()));
  };
  const Attempt& attempt = parts_.dispatcher.Assign({worker},
                                                    {.kind = Attempt::Kind::kEvaluate,
                                                     .batch = parts_.run.steps,
                                                     .shares = std::move(shares),
                                                     .deferred = true},
                                                    count_all_shares);
  running_[attempt.id()] = index;
}

void EvaluationPieces::Collect() {
  std::map<uint64_t, bool> is_complete;
  for (const Attempt& open : parts_.dispatcher.attempts()) is_complete[open.id()] = open.Complete();
  for (auto next = running_.begin(); next != running_.end();) {
    const auto [id, index] = *next++;
    const auto open = is_complete.find(id);
    if (open != is_complete.end() && !open->second) continue;
    running_.erase(id);
    Piece& piece = pieces_[index];
    std::optional<Attempt> attempt;
    if (open != is_complete.end()) attempt = parts_.dispatcher.TakeCompleted(id);
    if (!attempt) {
      waiting_[piece.worker].push_front(index);
      continue;
    }
    piece.report = attempt->shares().front().report.value_or(v1::Report());
    piece.predictions = attempt->TakePredictions();
    parts_.run.moved_at = parts_.run.now;
  }
}

absl::StatusOr<EvaluationPieces::Total> EvaluationPieces::TakeTotal() {
  Total total;
  for (Piece& piece : pieces_) {
    GRADSUM_RETURN_IF_ERROR(AddReport(total.report, piece.report));
    for (auto& [first, some] : piece.predictions) total.predictions.push_back(std::move(some));
    total.workers.insert(piece.worker);
  }
  return total;
}

}  // namespace gradsum
