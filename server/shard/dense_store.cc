#include "server/shard/dense_store.h"

#include <utility>

#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/codec/wire_formats.h"
#include "server/shard/dense_weights.h"

namespace gradsum {

// A norm's rounding depends on how its input is aligned, so the same bits need the same buffer.
DenseStore::DenseStore(const v1::ShardSetup& setup, const Layout& layout, const std::string& device,
                       VersionLedger& ledger, Observer& observer)
    : placement_(layout.placement()),
      sums_in_order_(setup.sums_in_order()),
      always_copies_(setup.clips() || sums_in_order_ || FormatOf(setup.wire()) != Format::kFloat32),
      ledger_(ledger),
      observer_(observer),
      weights_(std::make_unique<DenseWeights>(setup, layout, c10::Device(device))),
      chunks_(layout.ChunksOn(setup.index())) {}

DenseStore::~DenseStore() = default;

void DenseStore::Add(const ShardAttempt& attempt, size_t index, Share share) {
  FaultPoint("sum");
  Chunk& chunk = chunks_[index];
  // A newer attempt may begin at any moment, but it can't touch this chunk, and so can't be
  // completed and swap the slots, until this lock is free.
  absl::MutexLock lock(&chunk.mutex);
  if (chunk.attempt > attempt.id || ledger_.IsDropped(attempt.id)) return;
  if (std::exchange(chunk.attempt, attempt.id) < attempt.id) {
    chunk.shares = 0;
    chunk.used.assign(share.used.size(), 0);
    chunk.early.clear();
  }
  if (!sums_in_order_) return Sum(attempt, index, share);
  const int rank = share.rank;
  chunk.early[rank] = std::move(share);
  while (const auto next = chunk.early.extract(chunk.shares)) Sum(attempt, index, next.mapped());
}

void DenseStore::Sum(const ShardAttempt& attempt, size_t index, const Share& share) {
  if (attempt.base == 0) {
    weights_->Initialize(attempt.slot, index, share.values);
    return observer_.OnUpdated(attempt, index);
  }
  Chunk& chunk = chunks_[index];
  for (size_t i = 0; i < chunk.used.size(); ++i) chunk.used[i] |= share.used[i];
  Bytes sum = share.values;
  if (attempt.shares > 1 || always_copies_) {
    weights_->Accumulate(index, share.values, /*first=*/chunk.shares == 0);
    sum = weights_->Gradient(index);
  }
  if (++chunk.shares < attempt.shares) return;
  weights_->Measure(index, sum);
  if (observer_.OnSummed(attempt)) Step(attempt, index, sum);
}

void DenseStore::Step(const ShardAttempt& attempt, size_t index, Bytes gradient) {
  Chunk& chunk = chunks_[index];
  if (chunk.held != 0 && chunk.held_slot == attempt.slot && !chunk.set_aside) {
    chunk.set_aside = weights_->State(attempt.slot, index);
  }
  weights_->Update(attempt.slot, index, gradient, chunk.used, attempt.lr_factor);
  observer_.OnUpdated(attempt, index);
}

void DenseStore::ReleaseDropped() {
  if (!sums_in_order_) return;
  for (Chunk& chunk : chunks_) {
    absl::MutexLock lock(&chunk.mutex);
    if (ledger_.IsDropped(chunk.attempt)) chunk.early.clear();
  }
}

void DenseStore::Apply(const ShardAttempt& attempt, size_t index, Bytes gradient,
                       const std::string& used) {
  absl::MutexLock lock(&chunks_[index].mutex);
  chunks_[index].used = used;
  Step(attempt, index, gradient);
}

void DenseStore::Update(const ShardAttempt& attempt, double scale) {
  for (size_t index = 0; index < chunks_.size(); ++index) {
    absl::MutexLock lock(&chunks_[index].mutex);
    if (chunks_[index].attempt != attempt.id) return;
    if (scale != 1) weights_->ScaleGradient(index, scale);
    FaultPoint("clip");
    Step(attempt, index, weights_->Gradient(index));
  }
}

Bytes DenseStore::Weights(int slot, size_t index, v1::PullRequest::Form form) const {
  return weights_->Weights(slot, index, form);
}

void DenseStore::Copy(Bytes weights, MutableBytes destination, bool on_host) const {
  weights_->Copy(weights, destination, on_host);
}

double DenseStore::SquaredNorm() { return weights_->SquaredNorm(); }

absl::Status DenseStore::Restore(const v1::PushHeader& upload, int64_t part,
                                 const v1::ChunkState& state) {
  const size_t index = placement_.LocalIndex(part);
  if (!weights_->Fits(index, state)) {
    return absl::OutOfRangeError("a checkpoint's chunk doesn't fit this shard");
  }
  GRADSUM_ASSIGN_OR_RETURN(const std::optional<ShardAttempt> attempt, ledger_.Admit(upload, index));
  if (!attempt) return absl::UnavailableError("the shard has stopped taking the checkpoint");
  FaultPoint("restore");
  absl::MutexLock lock(&chunks_[index].mutex);
  if (chunks_[index].attempt > attempt->id) return absl::OkStatus();
  chunks_[index].attempt = attempt->id;
  weights_->SetState(attempt->slot, index, state);
  observer_.OnUpdated(*attempt, index);
  return absl::OkStatus();
}

absl::Status DenseStore::Hold(uint64_t version) {
  std::optional<int> slot = 0;
  if (version != 0 && !chunks_.empty()) {
    FaultPoint("hold");
    slot = ledger_.SlotOf(version);
  }
  if (!slot) return absl::InternalError("it lacks the version that it was asked to hold");
  for (Chunk& chunk : chunks_) {
    absl::MutexLock lock(&chunk.mutex);
    chunk.held = version;
    chunk.held_slot = *slot;
    chunk.set_aside.reset();
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::ChunkState> DenseStore::ReadHeld(uint64_t version, int64_t part) {
  const size_t index = placement_.LocalIndex(part);
  Chunk& chunk = chunks_[index];
  absl::MutexLock lock(&chunk.mutex);
  if (version == 0 || chunk.held != version) {
    return absl::FailedPreconditionError("the shard doesn't hold that version");
  }
  chunk.held = 0;
  if (auto copy = std::exchange(chunk.set_aside, std::nullopt)) return *std::move(copy);
  return weights_->State(chunk.held_slot, index);
}

}  // namespace gradsum
