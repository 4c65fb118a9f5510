#include <utility>

#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/tensor/guard.h"
#include "server/shard/shard.h"
#include "server/shard/shard_store.h"
#include "server/shard/table_store.h"

namespace gradsum {

absl::Status Shard::Restore(uint64_t attempt, int64_t chunk, const v1::ChunkState& state) {
  v1::RowPush push;
  v1::PushHeader& upload = *push.mutable_header();
  upload.set_attempt(attempt);
  upload.set_shares(1);
  if (tables_ && chunk >= layout_.chunks()) {
    GRADSUM_ASSIGN_OR_RETURN(const bool was_last, tables_->Restore(attempt, chunk, state));
    return was_last ? PushRows(std::move(push)) : absl::OkStatus();
  }
  if (!Owns(chunk) || !store_->Fits(chunk, state)) {
    return absl::OutOfRangeError("a checkpoint's chunk doesn't fit this shard");
  }
  GRADSUM_ASSIGN_OR_RETURN(const std::optional<Attempt> admitted,
                           Admit(upload, layout_.PlaceInShard(chunk)));
  if (!admitted) return absl::UnavailableError("the shard has stopped taking the checkpoint");
  FaultPoint("restore");
  ChunkSum& sum = sums_[layout_.PlaceInShard(chunk)];
  absl::MutexLock lock(&sum.mutex);
  if (sum.attempt > attempt) return absl::OkStatus();
  sum.attempt = attempt;
  return Guard([&] {
    store_->SetState(admitted->slot, chunk, state);
    NoteWritten(*admitted, chunk);
  });
}

absl::Status Shard::Hold(uint64_t version) {
  std::optional<int> slot = 0;
  if (version != 0 && !sums_.empty()) {
    FaultPoint("hold");
    absl::MutexLock lock(&mutex_);
    slot = SlotOf(version, 0);
  }
  if (!slot) return absl::InternalError("it lacks the version that it was asked to hold");
  for (ChunkSum& sum : sums_) {
    absl::MutexLock lock(&sum.mutex);
    sum.held = version;
    sum.held_slot = *slot;
    sum.set_aside.reset();
  }
  return tables_ ? tables_->Hold(version) : absl::OkStatus();
}

absl::StatusOr<v1::ChunkState> Shard::ReadHeld(uint64_t version, int64_t chunk) {
  FaultPoint("read_state");
  if (tables_ && chunk >= layout_.chunks()) return tables_->ReadHeld(version, chunk);
  if (!Owns(chunk)) return absl::OutOfRangeError("a read names another shard's chunk");
  ChunkSum& sum = sums_[layout_.PlaceInShard(chunk)];
  absl::MutexLock lock(&sum.mutex);
  if (version == 0 || sum.held != version) {
    return absl::FailedPreconditionError("the shard doesn't hold that version");
  }
  sum.held = 0;
  if (auto copy = std::exchange(sum.set_aside, std::nullopt)) return *std::move(copy);
  v1::ChunkState state;
  GRADSUM_RETURN_IF_ERROR(Guard([&] { state = store_->State(sum.held_slot, chunk); }));
  return state;
}

}  // namespace gradsum
