#include "server/shard/dense_store.h"

#include <utility>

#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/codec/wire_formats.h"
#include "server/shard/dense_weights.h"

namespace gradsum {

// A norm's rounding depends on how its input is aligned, so the same bits need the same buffer.
DenseStore::DenseStore(const v1::ShardSetup& setup, const Layout& layout, VersionLedger& ledger,
                       Observer& observer)
    : ChunkStore(setup, layout, ledger, observer),
      placement_(layout.placement()),
      always_copies_(setup.clips() || sums_in_order_ || FormatOf(setup.wire()) != Format::kFloat32),
      weights_(std::make_unique<DenseWeights>(setup, layout)),
      held_(chunks_.size()) {}

DenseStore::~DenseStore() = default;

void DenseStore::Sum(const ShardAttempt& attempt, size_t index, const Fragments& values) {
  if (attempt.base == 0) {
    weights_->Initialize(attempt.slot, index, values);
    return observer_.OnUpdated(attempt, index);
  }
  const int shares = chunks_[index].shares;
  Bytes sum = *values.begin();
  const bool is_aligned = reinterpret_cast<uintptr_t>(sum.data()) % alignof(float) == 0;
  if (attempt.shares > 1 || always_copies_ || !values.is_whole() || !is_aligned) {
    weights_->Accumulate(index, values, /*first=*/shares == 1);
    sum = weights_->Gradient(index);
  }
  if (shares < attempt.shares) return;
  weights_->Measure(index, sum);
  if (observer_.OnSummed(attempt)) Step(attempt, index, sum);
}

void DenseStore::Step(const ShardAttempt& attempt, size_t index, Bytes gradient) {
  Held& held = held_[index];
  if (held.version != 0 && held.slot == attempt.slot && !held.set_aside) {
    held.set_aside = weights_->State(attempt.slot, index);
  }
  weights_->Update(attempt.slot, index, gradient, chunks_[index].used, attempt.lr_factor);
  observer_.OnUpdated(attempt, index);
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

Bytes DenseStore::Pulled(int slot, size_t index, v1::PullRequest::Form form) const {
  return weights_->Weights(slot, index, form);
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
  for (size_t index = 0; index < chunks_.size(); ++index) {
    absl::MutexLock lock(&chunks_[index].mutex);
    held_[index] = {version, *slot};
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::ChunkState> DenseStore::ReadHeld(uint64_t version, int64_t part) {
  const size_t index = placement_.LocalIndex(part);
  Held& held = held_[index];
  absl::MutexLock lock(&chunks_[index].mutex);
  if (version == 0 || held.version != version) {
    return absl::FailedPreconditionError("the shard doesn't hold that version");
  }
  held.version = 0;
  if (auto copy = std::exchange(held.set_aside, std::nullopt)) return *std::move(copy);
  return weights_->State(held.slot, index);
}

}  // namespace gradsum
