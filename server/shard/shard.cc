#include "server/shard/shard.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/base/usable_cpus.h"
#include "common/codec/wire_formats.h"
#include "common/protocol/protocol.h"
#include "common/tensor/guard.h"
#include "server/shard/dense_store.h"
#include "server/shard/row_store.h"
#include "server/shard/sum_store.h"

namespace gradsum {
namespace {

// An update is bound by memory, whose bandwidth a few cores use up.
constexpr int kMostThreads = 8;

absl::Status CheckHeader(const v1::PushHeader& header, const v1::ShardSetup& setup) {
  if (header.attempt() == 0 || header.rank() < 0 || header.rank() >= header.shares() ||
      header.shares() > (header.base() == 0 || setup.defers() ? 1 : kMaxMembers) ||
      !std::isfinite(header.lr_factor())) {
    return absl::OutOfRangeError("a push has an impossible attempt, rank or learning rate");
  }
  return absl::OkStatus();
}

std::unique_ptr<ChunkStore> MakeChunkStore(const v1::ShardSetup& setup, const Layout& layout,
                                           VersionLedger& ledger, Store::Observer& observer) {
  if (layout.sums_only()) return MakeSumStore(setup, layout, ledger, observer);
  return std::make_unique<DenseStore>(setup, layout, ledger, observer);
}

double SquaredNorm(const std::vector<Store*>& stores) {
  double sum = 0;
  for (Store* store : stores) sum += store->SquaredNorm();
  return sum;
}

v1::ServeRequest Summed(uint64_t attempt, double squared_norm) {
  v1::ServeRequest report;
  report.mutable_summed()->set_attempt(attempt);
  report.mutable_summed()->set_squared_norm(squared_norm);
  return report;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Shard>> Shard::Create(const v1::ShardSetup& setup,
                                                     Reporter reporter) {
  GRADSUM_ASSIGN_OR_RETURN(Layout layout, Layout::Create(setup.partition()));
  if (setup.index() < 0 || setup.index() >= layout.shards()) {
    return absl::OutOfRangeError("the shard's index is out of range");
  }
  return Guard([&]() -> absl::StatusOr<std::shared_ptr<Shard>> {
    return std::shared_ptr<Shard>(new Shard(setup, std::move(layout), std::move(reporter)));
  });
}

Shard::Shard(const v1::ShardSetup& setup, Layout layout, Reporter reporter)
    : setup_(setup),
      layout_(std::move(layout)),
      threads_(std::min(UsableCpus(), kMostThreads)),
      ledger_(layout_.ChunksOn(index()) + (layout_.HasRowsOn(index()) ? 1 : 0),
              layout_.sums_only() ? layout_.ChunksOn(index()) : 0),
      chunks_(MakeChunkStore(setup, layout_, ledger_, *this)),
      backlog_(layout_, index(), wire()),
      past_versions_(layout_.ChunksOn(index())),
      reporter_(std::move(reporter)) {
  if (setup.trace()) timeline_.Enable(Timeline::Mode::kJoinRuns);
  if (!layout_.HasRowsOn(index())) return;
  Store::Observer& observer = *this;
  rows_ = std::make_unique<RowStore>(setup, layout_, ledger_, observer);
  stores_.push_back(rows_.get());
}

Shard::~Shard() = default;

Format Shard::wire() const { return FormatOf(setup_.wire()); }

Store* Shard::StoreOf(int64_t part) const {
  if (part < 0 || layout_.placement().ShardOf(part) != index()) return nullptr;
  return part < layout_.chunks() ? stores_.front() : rows_.get();
}

absl::StatusOr<size_t> Shard::PushedBytes(const v1::PushHeader& header) const {
  if (StoreOf(header.chunk()) != chunks_.get()) {
    return absl::OutOfRangeError("a push names another shard's chunk");
  }
  if (header.base() == 0 && layout_.sums_only()) {
    return absl::OutOfRangeError("a push brings weights to a shard that only sums");
  }
  return EncodedBytes(PushedFormat(wire(), header), layout_.Chunk(header.chunk()).size);
}

absl::Status Shard::Push(const v1::PushHeader& header, Fragments values,
                         std::shared_ptr<const void> owner) {
  GRADSUM_ASSIGN_OR_RETURN(const size_t bytes, PushedBytes(header));
  if (values.bytes() != bytes ||
      header.used().size() != layout_.Segments(layout_.Chunk(header.chunk())).size()) {
    return absl::OutOfRangeError("a push doesn't have the size of its chunk");
  }
  GRADSUM_RETURN_IF_ERROR(CheckHeader(header, setup_));
  return Guarded([&]() -> absl::Status {
    // A deferred gradient goes through the steps below when the coordinator says Apply.
    if (setup_.defers() && header.base() != 0) {
      return Defer(header.attempt(), backlog_.Add(header, values));
    }
    // A newer attempt's first push commits or drops the last attempt, by the base that it names.
    const size_t piece = layout_.placement().LocalIndex(header.chunk());
    GRADSUM_ASSIGN_OR_RETURN(const std::optional<ShardAttempt> attempt,
                             ledger_.Admit(header, piece));
    if (!attempt) return absl::OkStatus();
    // The store adds the share. After the chunk's last share it calls OnSummed, makes what a pull
    // gets, and calls OnUpdated, which answers the pulls that wait for the chunk.
    const Timeline::Scope span(timeline_, "shard", "sum and update");
    chunks_->Add(*attempt, piece,
                 {header.rank(), header.used(), std::move(values), std::move(owner)});
    return absl::OkStatus();
  });
}

// With clipping, the update waits for a Clip, which needs the norm of all shards' sums.
bool Shard::OnSummed(const ShardAttempt& attempt) {
  if (!setup_.clips()) return true;
  if (ledger_.NoteSummed(attempt)) Report(Summed(attempt.id, SquaredNorm(stores_)));
  return false;
}

void Shard::OnUpdated(const ShardAttempt& attempt, size_t piece) {
  if (setup_.defers() && std::cmp_less(piece, layout_.ChunksOn(index()))) {
    past_versions_.Store(attempt.id, piece,
                         chunks_->Pulled(attempt.slot, piece, v1::PullRequest::FORM_FULL));
  }
  if (!ledger_.NoteUpdated(attempt, piece)) return;
  v1::ServeRequest report;
  report.mutable_updated()->set_attempt(attempt.id);
  report.mutable_updated()->set_squared_norm(SquaredNorm(stores_));
  Report(std::move(report));
}

void Shard::Pull(uint64_t version, int64_t index, v1::PullRequest::Form form, OnChunk on_chunk) {
  if (setup_.defers() && form == v1::PullRequest::FORM_FULL) {
    return on_chunk(past_versions_.Find(version, index));
  }
  ledger_.WhenDecided(
      version, index, [this, index, form, on_chunk = std::move(on_chunk)](std::optional<int> slot) {
        on_chunk(slot ? std::optional(chunks_->Pulled(*slot, index, form)) : std::nullopt);
      });
}

absl::StatusOr<v1::ServeRowsResponse> Shard::ServeRows(v1::ServeRowsRequest request) {
  if (!rows_) return absl::OutOfRangeError("this shard has no rows");
  FaultPoint("rows");
  if (request.has_fetch()) return rows_->Fetch(request.fetch());
  if (request.has_changes()) return rows_->Changes(request.changes());
  if (request.has_upload()) GRADSUM_RETURN_IF_ERROR(rows_->Upload(request.upload()));
  if (!request.has_push()) return v1::ServeRowsResponse();

  const v1::PushHeader& header = request.push().header();
  v1::RowGradients& gradients = *request.mutable_push()->mutable_gradients();
  GRADSUM_RETURN_IF_ERROR(CheckHeader(header, setup_));
  GRADSUM_RETURN_IF_ERROR(rows_->Check(gradients));
  const Timeline::Scope span(timeline_, "rows", "sum rows");
  GRADSUM_RETURN_IF_ERROR(Guarded([&] {
    return setup_.defers() && header.base() != 0
               ? Defer(header.attempt(), backlog_.Add(header, gradients))
               : rows_->Push(header, std::move(gradients));
  }));
  return v1::ServeRowsResponse();
}

absl::Status Shard::Defer(uint64_t attempt, const Backlog::Norm& norm) {
  GRADSUM_ASSIGN_OR_RETURN(const std::optional<double> squared, norm);
  if (squared) Report(Summed(attempt, *squared));
  return absl::OkStatus();
}

void Shard::Obey(const v1::ServeResponse& order) {
  Guarded([&] {
    if (order.has_apply()) Apply(order.apply());
    if (const auto attempt = ledger_.TakeSummed(order.clip().attempt())) {
      const Timeline::Scope span(timeline_, "shard", "sum and update");
      for (Store* store : stores_) store->Update(*attempt, order.clip().scale());
    }
    if (order.has_keep()) {
      backlog_.Keep(order.keep());
      past_versions_.Keep(order.keep());
    }
    if (order.has_drop()) {
      ledger_.Drop(order.drop().attempt());
      chunks_->ReleaseDropped();
      exchanges_.Drop(order.drop().attempt());
    }
    if (order.has_hold()) {
      for (Store* store : stores_) ThrowIfError(store->Hold(order.hold().version()));
      v1::ServeRequest answer;
      *answer.mutable_held() = order.hold();
      Report(std::move(answer));
    }
    return absl::OkStatus();
  }).IgnoreError();
}

// As if the gradient were pushed just now, on the current version.
void Shard::Apply(const v1::Apply& order) {
  const std::shared_ptr<Backlog::Gradient> gradient = backlog_.Find(order.gradient());
  if (!gradient) return;
  v1::PushHeader header;
  header.set_attempt(order.attempt());
  header.set_base(order.base());
  header.set_shares(1);
  header.set_lr_factor(gradient->lr_factor);
  const Timeline::Scope span(timeline_, "shard", "sum and update");
  const int64_t chunks = layout_.ChunksOn(index());
  for (int64_t piece = 0; piece < chunks + (rows_ ? 1 : 0); ++piece) {
    const std::optional<ShardAttempt> attempt = ValueOrThrow(ledger_.Admit(header, piece));
    if (!attempt) return;
    FaultPoint("apply");
    if (piece == chunks) {
      rows_->Stage(*attempt, std::move(gradient->rows));
      return rows_->Update(*attempt, order.scale());
    }
    const int64_t size = layout_.Chunk(layout_.placement().PartAt(index(), piece)).size;
    const auto values =
        absl::MakeSpan(gradient->values).subspan(piece * layout_.chunk_size(), size);
    if (order.scale() != 1) {
      for (float& value : values) value *= static_cast<float>(order.scale());
    }
    dynamic_cast<DenseStore&>(*chunks_).Apply(*attempt, piece, BytesOf(values),
                                              gradient->used[piece]);
  }
}

absl::Status Shard::Restore(uint64_t attempt, int64_t part, const v1::ChunkState& state) {
  Store* const store = StoreOf(part);
  if (store == nullptr) return absl::OutOfRangeError("a checkpoint's chunk is another shard's");
  v1::PushHeader upload;
  upload.set_attempt(attempt);
  upload.set_shares(1);
  return Guard([&] { return store->Restore(upload, part, state); });
}

absl::StatusOr<v1::ChunkState> Shard::ReadHeld(uint64_t version, int64_t part) {
  FaultPoint("read_state");
  Store* const store = StoreOf(part);
  if (store == nullptr) return absl::OutOfRangeError("a read names another shard's chunk");
  return Guard([&] { return store->ReadHeld(version, part); });
}

void Shard::Report(v1::ServeRequest report) {
  timeline_.AttachTo(report);
  absl::MutexLock lock(&reporter_mutex_);
  if (reporter_) reporter_(report);
}

absl::Status Shard::Guarded(absl::FunctionRef<absl::Status()> body) {
  absl::Status result;
  if (const absl::Status failure = Guard([&] { result = body(); }); !failure.ok()) {
    v1::ServeRequest report;
    *report.mutable_failure() = ToOutcome(failure);
    Report(std::move(report));
  }
  return result;
}

void Shard::Close() {
  ledger_.Close();
  chunks_->ReleaseDropped();
  exchanges_.Drop(std::numeric_limits<uint64_t>::max());
  absl::MutexLock lock(&reporter_mutex_);
  reporter_ = nullptr;
}

}  // namespace gradsum
