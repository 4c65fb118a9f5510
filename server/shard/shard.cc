#include "server/shard/shard.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/base/usable_cpus.h"
#include "common/step/protocol.h"
#include "common/step/wire_formats.h"
#include "common/tensor/guard.h"
#include "server/shard/past_versions.h"
#include "server/shard/shard_store.h"
#include "server/shard/table_store.h"

namespace gradsum {
namespace {

// An update is bound by memory, whose bandwidth a few cores use up.
constexpr int kMostThreads = 8;

}  // namespace

absl::StatusOr<std::shared_ptr<Shard>> Shard::Create(const v1::ShardSetup& setup,
                                                     const std::string& device, Reporter reporter) {
  GRADSUM_ASSIGN_OR_RETURN(Layout layout, Layout::Create(setup.partition()));
  if (setup.index() < 0 || setup.index() >= layout.shards()) {
    return absl::OutOfRangeError("the shard's index is out of range");
  }
  const bool on_cpu = device == "cpu";
  if (setup.defers() && !on_cpu) return absl::InternalError("an async shard can't be on a GPU");
  std::shared_ptr<Shard> shard;
  const int threads = on_cpu ? std::min(UsableCpus(), kMostThreads) : 1;
  GRADSUM_RETURN_IF_ERROR(Guard([&] {
    auto store = std::make_unique<ShardStore>(setup, layout, c10::Device(device));
    shard =
        std::shared_ptr<Shard>(new Shard(setup, std::move(layout), threads, std::move(reporter)));
    shard->store_ = std::move(store);
    if (shard->layout_.HasRowsOn(setup.index())) {
      shard->tables_ = std::make_unique<TableStore>(setup, shard->layout_);
    }
  }));
  return shard;
}

Shard::Shard(const v1::ShardSetup& setup, Layout layout, int threads, Reporter reporter)
    : layout_(std::move(layout)),
      index_(setup.index()),
      wire_(FormatOf(setup.wire())),
      threads_(threads),
      clips_(setup.clips()),
      sums_in_order_(setup.sums_in_order()),
      incarnation_(setup.incarnation()),
      sums_(layout_.ChunksOn(index_)),
      places_(sums_.size() + (layout_.HasRowsOn(index_) ? 1 : 0)),
      reporter_(std::move(reporter)),
      made_by_(places_) {
  if (setup.trace()) timeline_.Enable(Timeline::Mode::kJoinRuns);
  if (!setup.defers()) return;
  backlog_ = std::make_unique<Backlog>(layout_, index_, wire_);
  past_versions_ = std::make_unique<PastVersions>(sums_.size());
}

Shard::~Shard() = default;

bool Shard::Owns(int64_t chunk) const {
  return chunk >= 0 && chunk < layout_.chunks() && layout_.ShardOf(chunk) == index_;
}

absl::StatusOr<size_t> Shard::PushedBytes(const v1::PushHeader& header) const {
  if (!Owns(header.chunk())) return absl::OutOfRangeError("a push names another shard's chunk");
  return EncodedBytes(PushedFormat(wire_, header), layout_.Chunk(header.chunk()).size);
}

absl::Status Shard::Push(const v1::PushHeader& header, Bytes values) {
  GRADSUM_ASSIGN_OR_RETURN(const size_t bytes, PushedBytes(header));
  if (values.size() != bytes ||
      header.used().size() != layout_.Segments(layout_.Chunk(header.chunk())).size()) {
    return absl::OutOfRangeError("a push doesn't have the size of its chunk");
  }
  GRADSUM_RETURN_IF_ERROR(CheckHeader(header));
  if (backlog_ && header.base() != 0) {
    return Defer(header.attempt(), [&] { return backlog_->Add(header, values); });
  }
  GRADSUM_ASSIGN_OR_RETURN(const std::optional<Attempt> attempt,
                           Admit(header, layout_.PlaceInShard(header.chunk())));
  if (attempt) ReportIfError(Guard([&] { AddShare(*attempt, header, values); }));
  return absl::OkStatus();
}

absl::Status Shard::CheckHeader(const v1::PushHeader& header) const {
  if (header.attempt() == 0 || header.rank() < 0 || header.rank() >= header.shares() ||
      header.shares() > (header.base() == 0 || backlog_ ? 1 : kMaxMembers) ||
      !std::isfinite(header.lr_factor())) {
    return absl::OutOfRangeError("a push has an impossible attempt, rank or learning rate");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Shard::Attempt>> Shard::Admit(const v1::PushHeader& header,
                                                           size_t place) {
  absl::MutexLock lock(&mutex_);
  if (header.attempt() <= dropped_ || header.attempt() < attempt_.id) return std::nullopt;
  if (header.attempt() > attempt_.id) GRADSUM_RETURN_IF_ERROR(Begin(header));
  if (header.base() != attempt_.base || header.shares() != attempt_.shares) {
    return absl::FailedPreconditionError("a push disagrees with the others of its attempt");
  }
  auto pushed = pushed_[header.rank() * places_ + place];
  if (pushed) return std::nullopt;
  pushed = true;
  return attempt_;
}

absl::Status Shard::Begin(const v1::PushHeader& header) {
  int slot = attempt_.slot;
  if (header.base() == attempt_.id && updated_ == places_) {
    current_ = attempt_.id;
    slot = 1 - slot;
  } else if (header.base() != current_) {
    return absl::FailedPreconditionError("a push is based on a version that this shard lacks");
  }
  attempt_ = {header.attempt(), header.base(), header.shares(), header.lr_factor(), slot};
  pushed_.assign(header.shares() * places_, false);
  summed_ = updated_ = 0;
  return absl::OkStatus();
}

void Shard::AddShare(const Attempt& attempt, const v1::PushHeader& header, Bytes values) {
  const int64_t chunk = header.chunk();
  ChunkSum& sum = sums_[layout_.PlaceInShard(chunk)];
  // A newer attempt may begin at any moment, but it can't touch this chunk, and so can't be
  // completed and swap the slots, until this lock is free.
  const auto its_turn = [&]() ABSL_SHARED_LOCKS_REQUIRED(sum.mutex) {
    return !sums_in_order_ || attempt.id <= dropped_ || sum.attempt > attempt.id ||
           header.rank() == (sum.attempt == attempt.id ? sum.shares : 0);
  };
  FaultPoint("sum");
  absl::MutexLock lock(&sum.mutex, absl::Condition(&its_turn));
  if (sum.attempt > attempt.id || attempt.id <= dropped_) return;
  const Timeline::Scope span(timeline_, lane_, "sum and update");
  if (sum.attempt < attempt.id) {
    sum.attempt = attempt.id;
    sum.shares = 0;
    sum.used.assign(header.used().size(), 0);
  }
  if (attempt.base == 0) {
    store_->Initialize(attempt.slot, chunk, values);
    return NoteWritten(attempt, chunk);
  }

  for (size_t i = 0; i < sum.used.size(); ++i) sum.used[i] |= header.used()[i];
  // A norm's rounding depends on how its input is aligned, so the same bits need the same buffer.
  if (attempt.shares > 1 || clips_ || sums_in_order_ || wire_ != Format::kFloat32) {
    store_->Accumulate(chunk, values, /*first=*/sum.shares == 0);
    values = store_->Gradient(chunk);
  }
  if (++sum.shares < attempt.shares) return;
  store_->Measure(chunk, values);
  if (clips_) return NoteSummed(attempt);
  Update(attempt, chunk, sum, values);
}

void Shard::Update(const Attempt& attempt, int64_t chunk, ChunkSum& sum, Bytes gradient) {
  if (sum.held != 0 && sum.held_slot == attempt.slot && !sum.set_aside) {
    sum.set_aside = store_->State(attempt.slot, chunk);
  }
  store_->Update(attempt.slot, chunk, gradient, sum.used, attempt.lr_factor);
  NoteWritten(attempt, chunk);
}

void Shard::Clip(const v1::Clip& clip) {
  Attempt attempt;
  {
    absl::MutexLock lock(&mutex_);
    if (clip.attempt() != attempt_.id || summed_ != places_ || places_ == 0) return;
    summed_ = 0;  // A second Clip must not scale the gradient again.
    attempt = attempt_;
  }
  const Timeline::Scope span(timeline_, lane_, "sum and update");
  ReportIfError(Guard([&] {
    for (int64_t chunk = index_; chunk < layout_.chunks(); chunk += layout_.shards()) {
      ChunkSum& sum = sums_[layout_.PlaceInShard(chunk)];
      absl::MutexLock lock(&sum.mutex);
      if (sum.attempt != attempt.id) return;
      if (clip.scale() != 1) store_->ScaleGradient(chunk, clip.scale());
      FaultPoint("clip");
      Update(attempt, chunk, sum, store_->Gradient(chunk));
    }
    if (!tables_) return;
    tables_->Scale(attempt.id, clip.scale());
    NoteUpdated(attempt, sums_.size());
  }));
}

void Shard::NoteSummed(const Attempt& attempt) {
  {
    absl::MutexLock lock(&mutex_);
    if (attempt.id != attempt_.id || ++summed_ < places_) return;
  }
  ReportSummed(attempt.id, SquaredNorm());
}

double Shard::SquaredNorm() const {
  return store_->SquaredNorm() + (tables_ ? tables_->SquaredNorm() : 0);
}

void Shard::ReportSummed(uint64_t attempt, double squared_norm) {
  v1::ServeRequest report;
  report.mutable_summed()->set_attempt(attempt);
  report.mutable_summed()->set_squared_norm(squared_norm);
  Report(std::move(report));
}

void Shard::NoteWritten(const Attempt& attempt, int64_t chunk) {
  const int64_t place = layout_.PlaceInShard(chunk);
  if (past_versions_) {
    past_versions_->Store(attempt.id, place,
                          store_->Weights(attempt.slot, chunk, v1::PullRequest::FORM_REPLICA));
  }
  NoteUpdated(attempt, place);
}

void Shard::NoteUpdated(const Attempt& attempt, size_t place) {
  {
    absl::MutexLock lock(&mutex_);
    if (attempt.id != attempt_.id) return;
    made_by_[place] = attempt.id;
    if (++updated_ < places_) return;
  }
  v1::ServeRequest report;
  report.mutable_updated()->set_attempt(attempt.id);
  report.mutable_updated()->set_squared_norm(SquaredNorm());
  Report(std::move(report));
}

void Shard::Report(v1::ServeRequest report) {
  timeline_.AttachTo(report);
  absl::MutexLock lock(&reporter_mutex_);
  if (reporter_) reporter_(report);
}

void Shard::ReportIfError(const absl::Status& status) {
  if (status.ok()) return;
  v1::ServeRequest report;
  *report.mutable_failure() = ToOutcome(status);
  Report(std::move(report));
}

bool Shard::Decided(uint64_t version, int64_t place) const {
  return version <= dropped_ || version < attempt_.id || made_by_[place] == version;
}

bool Shard::IsDecided(uint64_t version, int64_t chunk) {
  absl::MutexLock lock(&mutex_);
  return Decided(version, layout_.PlaceInShard(chunk));
}

std::optional<int> Shard::SlotOf(uint64_t version, int64_t place) const {
  if (version == 0) return std::nullopt;
  if (version == attempt_.id && made_by_[place] == version) return attempt_.slot;
  if (version == current_) return 1 - attempt_.slot;
  return std::nullopt;
}

std::optional<Bytes> Shard::AwaitChunk(uint64_t version, int64_t chunk, v1::PullRequest::Form form,
                                       absl::FunctionRef<bool()> cancelled) {
  const int64_t place = layout_.PlaceInShard(chunk);
  if (past_versions_ && form == v1::PullRequest::FORM_REPLICA) {
    return past_versions_->Find(version, place);
  }
  const auto decided = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return Decided(version, place); };
  do {
    absl::MutexLock lock(&mutex_);
    if (mutex_.AwaitWithTimeout(absl::Condition(&decided), absl::Milliseconds(200))) {
      const std::optional<int> slot = SlotOf(version, place);
      if (closed_ || !slot) return std::nullopt;
      return store_->Weights(*slot, chunk, form);
    }
  } while (!cancelled());
  return std::nullopt;
}

absl::Status Shard::Copy(Bytes weights, MutableBytes destination, bool on_host) const {
  return Guard([&] { store_->Copy(weights, destination, on_host); });
}

void Shard::Drop(uint64_t attempt) {
  {
    absl::MutexLock lock(&mutex_);
    dropped_ = std::max(dropped_.load(), attempt);
  }
  if (!sums_in_order_) return;
  // Releasing an absl::Mutex is what re-evaluates its waiters' conditions.
  for (ChunkSum& sum : sums_) absl::MutexLock lock(&sum.mutex);
}

void Shard::Close() {
  {
    absl::MutexLock lock(&mutex_);
    closed_ = true;
  }
  Drop(std::numeric_limits<uint64_t>::max());
  absl::MutexLock lock(&reporter_mutex_);
  reporter_ = nullptr;
}

}  // namespace gradsum
