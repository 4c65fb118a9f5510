#include "server/shard/backlog.h"

#include <algorithm>
#include <numeric>

#include <ATen/ops/dot.h>

#include "common/base/status.h"
#include "common/codec/decode_fragments.h"
#include "common/protocol/limits.h"
#include "common/tensor/wrap.h"

namespace gradsum {

Backlog::Backlog(const Layout& layout, int shard, Format wire)
    : layout_(layout),
      wire_(wire),
      chunks_(layout.ChunksOn(shard)),
      places_(chunks_ + (layout.HasRowsOn(shard) ? 1 : 0)) {}

Backlog::Norm Backlog::Add(const v1::PushHeader& header, const Fragments& values) {
  const int64_t place = layout_.placement().LocalIndex(header.chunk());
  GRADSUM_ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry, Admit(header, place));
  if (!entry) return std::nullopt;
  const at::Tensor chunk =
      WrapFloats(absl::MakeSpan(entry->values)
                     .subspan(place * layout_.chunk_size(), layout_.Chunk(header.chunk()).size));
  DecodeFragments(wire_, values, /*add=*/false, chunk);
  entry->used[place] = header.used();
  return NoteAdded(*entry, place, at::dot(chunk, chunk).item<double>());
}

Backlog::Norm Backlog::Add(const v1::PushHeader& header, const v1::RowGradients& rows) {
  GRADSUM_ASSIGN_OR_RETURN(const std::shared_ptr<Entry> entry, Admit(header, chunks_));
  if (!entry) return std::nullopt;
  entry->rows = SumRows(layout_, {&rows, 1});
  return NoteAdded(*entry, chunks_, entry->rows.squared_norm);
}

bool Backlog::IsLive(uint64_t attempt) const {
  return attempt > keep_.last_attempt() || std::ranges::count(keep_.gradients(), attempt) > 0;
}

absl::StatusOr<std::shared_ptr<Backlog::Entry>> Backlog::Admit(const v1::PushHeader& header,
                                                               size_t place) {
  absl::MutexLock lock(&mutex_);
  if (!IsLive(header.attempt())) return nullptr;
  auto found = std::ranges::find(entries_, header.attempt(), &Entry::attempt);
  if (found == entries_.end()) {
    found = std::ranges::find_if(
        entries_, [](const auto& entry) { return entry->attempt == 0 && entry.use_count() == 1; });
    if (found == entries_.end()) {
      if (std::ssize(entries_) == kMaxMembers) {
        return absl::OutOfRangeError("more gradients are waiting than a job can have workers");
      }
      found = entries_.insert(found, std::make_shared<Entry>());
    }
    Entry& entry = **found;
    entry.values.resize(chunks_ * layout_.chunk_size());
    entry.used.resize(chunks_);
    entry.lr_factor = header.lr_factor();
    entry.attempt = header.attempt();
    entry.pushed.assign(places_, false);
    entry.squared_norms.assign(places_, 0);
    entry.awaited = places_;
  }
  if ((*found)->pushed[place]) return nullptr;
  (*found)->pushed[place] = true;
  return *found;
}

std::optional<double> Backlog::NoteAdded(Entry& entry, size_t place, double squared_norm) {
  absl::MutexLock lock(&mutex_);
  entry.squared_norms[place] = squared_norm;
  if (--entry.awaited > 0) return std::nullopt;
  return std::accumulate(entry.squared_norms.begin(), entry.squared_norms.end(), 0.0);
}

std::shared_ptr<Backlog::Gradient> Backlog::Find(uint64_t attempt) {
  absl::MutexLock lock(&mutex_);
  const auto found = std::ranges::find(entries_, attempt, &Entry::attempt);
  return attempt != 0 && found != entries_.end() && (*found)->awaited == 0 ? *found : nullptr;
}

void Backlog::Keep(const v1::Keep& keep) {
  absl::MutexLock lock(&mutex_);
  keep_ = keep;
  for (const std::shared_ptr<Entry>& entry : entries_) {
    if (!IsLive(entry->attempt)) entry->attempt = 0;
  }
}

}  // namespace gradsum
