#include <utility>

#include "common/base/fault_point.h"
#include "common/tensor/guard.h"
#include "server/shard/backlog.h"
#include "server/shard/past_versions.h"
#include "server/shard/shard.h"
#include "server/shard/table_store.h"

namespace gradsum {

absl::Status Shard::Defer(uint64_t attempt, absl::FunctionRef<Backlog::Norm()> add) {
  Backlog::Norm norm = std::nullopt;
  ReportIfError(Guard([&] { norm = add(); }));
  if (!norm.ok()) return norm.status();
  if (const std::optional<double> squared = *norm) ReportSummed(attempt, *squared);
  return absl::OkStatus();
}

void Shard::Apply(const v1::Apply& order) {
  const auto gradient = backlog_ ? backlog_->Find(order.gradient()) : nullptr;
  if (!gradient) return;
  v1::PushHeader header;
  header.set_attempt(order.attempt());
  header.set_base(order.base());
  header.set_shares(1);
  header.set_lr_factor(gradient->lr_factor);
  const Timeline::Scope span(timeline_, lane_, "sum and update");
  ReportIfError(Guard([&] {
    // As if the gradient were pushed just now, on the current version.
    for (size_t place = 0; place < places_; ++place) {
      const absl::StatusOr<std::optional<Attempt>> admitted = Admit(header, place);
      ThrowIfError(admitted.status());
      const std::optional<Attempt>& attempt = *admitted;
      if (!attempt) return;
      FaultPoint("apply");
      if (place == sums_.size()) {
        tables_->Stage(header, std::move(gradient->rows));
        tables_->Scale(attempt->id, order.scale());
        return NoteUpdated(*attempt, place);
      }
      const int64_t chunk = static_cast<int64_t>(place) * layout_.shards() + index_;
      const absl::Span<float> values =
          absl::MakeSpan(gradient->values)
              .subspan(place * layout_.chunk_size(), layout_.Chunk(chunk).size);
      if (order.scale() != 1) {
        for (float& value : values) value *= static_cast<float>(order.scale());
      }
      ChunkSum& sum = sums_[place];
      absl::MutexLock lock(&sum.mutex);
      sum.used = gradient->used[place];
      Update(*attempt, chunk, sum, BytesOf(values));
    }
  }));
}

void Shard::Keep(const v1::Keep& keep) {
  if (!backlog_) return;
  backlog_->Keep(keep);
  past_versions_->Keep(keep);
}

}  // namespace gradsum
