#include "server/shard/shard.h"

#include <utility>

#include "common/base/status.h"
#include "common/step/protocol.h"
#include "common/tensor/guard.h"
#include "server/shard/shard_store.h"

namespace gradsum {
namespace {

constexpr int kMaxShares = 1 << 16;

}  // namespace

absl::StatusOr<std::shared_ptr<Shard>> Shard::Create(const v1::ShardSetup& setup, int gpu,
                                                     Reporter reporter) {
  GRADSUM_ASSIGN_OR_RETURN(Layout layout, Layout::Create(setup.partition()));
  if (setup.index() < 0 || setup.index() >= layout.shards()) {
    return absl::OutOfRangeError("the shard's index is out of range");
  }
  std::shared_ptr<Shard> shard(new Shard(setup, std::move(layout), std::move(reporter)));
  const c10::Device device = gpu < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, gpu);
  GRADSUM_RETURN_IF_ERROR(
      Guard([&] { shard->store_ = std::make_unique<ShardStore>(setup, shard->layout_, device); }));
  return shard;
}

Shard::Shard(const v1::ShardSetup& setup, Layout layout, Reporter reporter)
    : layout_(std::move(layout)),
      index_(setup.index()),
      clips_(setup.clips()),
      reporter_(std::move(reporter)),
      sums_(layout_.ChunksOn(index_)),
      made_by_(sums_.size()) {}

Shard::~Shard() = default;

bool Shard::Owns(int64_t chunk) const {
  return chunk >= 0 && chunk < layout_.chunks() && layout_.ShardOf(chunk) == index_;
}

absl::Status Shard::Push(const v1::PushHeader& header, absl::Span<const float> values) {
  if (!Owns(header.chunk())) return absl::OutOfRangeError("a push names another shard's chunk");
  const Extent extent = layout_.Chunk(header.chunk());
  if (std::cmp_not_equal(values.size(), extent.size) ||
      header.used().size() != layout_.Segments(extent).size()) {
    return absl::OutOfRangeError("a push doesn't have the size of its chunk");
  }
  if (header.attempt() == 0 || header.rank() < 0 || header.rank() >= header.shares() ||
      header.shares() > (header.base() == 0 ? 1 : kMaxShares)) {
    return absl::OutOfRangeError("a push has an impossible attempt or rank");
  }
  GRADSUM_ASSIGN_OR_RETURN(const std::optional<Attempt> attempt, Admit(header));
  if (attempt) ReportIfError(Guard([&] { AddShare(*attempt, header, values); }));
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Shard::Attempt>> Shard::Admit(const v1::PushHeader& header) {
  absl::MutexLock lock(&mutex_);
  if (closed_ || header.attempt() < attempt_.id) return std::nullopt;
  if (header.attempt() > attempt_.id) GRADSUM_RETURN_IF_ERROR(Begin(header));
  if (header.base() != attempt_.base || header.shares() != attempt_.shares) {
    return absl::FailedPreconditionError("a push disagrees with the others of its attempt");
  }
  int64_t& pushed = pushed_[header.rank()];
  const int64_t place = layout_.PlaceInShard(header.chunk());
  if (place < pushed) return std::nullopt;
  if (place > pushed) return absl::FailedPreconditionError("a push skips a chunk");
  ++pushed;
  return attempt_;
}

absl::Status Shard::Begin(const v1::PushHeader& header) {
  if (layout_.PlaceInShard(header.chunk()) != 0) {
    return absl::FailedPreconditionError("a push skips a chunk");
  }
  int slot = attempt_.slot;
  if (header.base() == attempt_.id && updated_ == sums_.size()) {
    current_ = attempt_.id;
    slot = 1 - slot;
  } else if (header.base() != current_) {
    return absl::FailedPreconditionError("a push is based on a version that this shard lacks");
  }
  attempt_ = {header.attempt(), header.base(), header.shares(), header.lr_factor(), slot};
  pushed_.assign(header.shares(), 0);
  summed_ = updated_ = 0;
  return absl::OkStatus();
}

void Shard::AddShare(const Attempt& attempt, const v1::PushHeader& header,
                     absl::Span<const float> values) {
  const int64_t chunk = header.chunk();
  ChunkSum& sum = sums_[layout_.PlaceInShard(chunk)];
  // A newer attempt may begin at any moment, but it can't touch this chunk, and so can't be
  // completed and swap the slots, until this lock is free.
  absl::MutexLock lock(&sum.mutex);
  if (sum.attempt > attempt.id) return;
  if (sum.attempt < attempt.id) {
    sum.attempt = attempt.id;
    sum.shares = 0;
    sum.used.assign(header.used().size(), 0);
  }
  if (attempt.base == 0) {
    store_->Initialize(attempt.slot, chunk, values);
    return NoteUpdated(attempt, chunk);
  }

  for (size_t i = 0; i < sum.used.size(); ++i) sum.used[i] |= header.used()[i];
  if (attempt.shares > 1 || clips_) {
    store_->Accumulate(chunk, values, /*first=*/sum.shares == 0);
    values = store_->Gradient(chunk);
  }
  if (++sum.shares < attempt.shares) return;
  store_->Measure(chunk, values);
  if (clips_) return NoteSummed(attempt);
  store_->Update(attempt.slot, chunk, values, sum.used, attempt.lr_factor);
  NoteUpdated(attempt, chunk);
}

void Shard::Clip(const v1::Clip& clip) {
  Attempt attempt;
  {
    absl::MutexLock lock(&mutex_);
    if (clip.attempt() != attempt_.id || summed_ != sums_.size()) return;
    summed_ = 0;  // A second Clip must not scale the gradient again.
    attempt = attempt_;
  }
  ReportIfError(Guard([&] {
    for (int64_t chunk = index_; chunk < layout_.chunks(); chunk += layout_.shards()) {
      ChunkSum& sum = sums_[layout_.PlaceInShard(chunk)];
      absl::MutexLock lock(&sum.mutex);
      if (sum.attempt != attempt.id) return;
      if (clip.scale() != 1) store_->ScaleGradient(chunk, clip.scale());
      store_->Update(attempt.slot, chunk, store_->Gradient(chunk), sum.used, attempt.lr_factor);
      NoteUpdated(attempt, chunk);
    }
  }));
}

void Shard::NoteSummed(const Attempt& attempt) {
  {
    absl::MutexLock lock(&mutex_);
    if (attempt.id != attempt_.id || ++summed_ < sums_.size()) return;
  }
  v1::ServeRequest report;
  report.mutable_summed()->set_attempt(attempt.id);
  report.mutable_summed()->set_squared_norm(store_->SquaredNorm());
  reporter_(report);
}

void Shard::NoteUpdated(const Attempt& attempt, int64_t chunk) {
  {
    absl::MutexLock lock(&mutex_);
    if (attempt.id != attempt_.id) return;
    made_by_[layout_.PlaceInShard(chunk)] = attempt.id;
    if (++updated_ < sums_.size()) return;
  }
  v1::ServeRequest report;
  report.mutable_updated()->set_attempt(attempt.id);
  report.mutable_updated()->set_squared_norm(store_->SquaredNorm());
  reporter_(report);
}

void Shard::ReportIfError(const absl::Status& status) {
  if (status.ok()) return;
  v1::ServeRequest report;
  *report.mutable_failure() = ToOutcome(status);
  reporter_(report);
}

std::optional<int> Shard::AwaitChunk(uint64_t version, int64_t chunk,
                                     const std::atomic<bool>& cancelled) {
  const int64_t place = layout_.PlaceInShard(chunk);
  const auto decided = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return closed_ || cancelled || version < attempt_.id || made_by_[place] == version;
  };
  absl::MutexLock lock(&mutex_, absl::Condition(&decided));
  if (closed_ || cancelled || version == 0) return std::nullopt;
  if (version == attempt_.id) return attempt_.slot;
  if (version == current_) return 1 - attempt_.slot;
  return std::nullopt;
}

absl::Span<const float> Shard::Weights(int slot, int64_t chunk) const {
  return store_->Weights(slot, chunk);
}

absl::Status Shard::CopyWeights(int slot, int64_t chunk, float* destination, bool on_host) const {
  return Guard([&] { store_->CopyWeights(slot, chunk, destination, on_host); });
}

// Releasing an absl::Mutex is what re-evaluates its waiters' conditions.
void Shard::Wake() { absl::MutexLock lock(&mutex_); }

void Shard::Close() {
  absl::MutexLock lock(&mutex_);
  closed_ = true;
}

}  // namespace gradsum
