#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include <absl/status/statusor.h>

#include "common/protocol/snapshot.h"
#include "gradsum/v1/checkpoint.pb.h"
#include "gradsum/v1/shard.pb.h"
#include "server/checkpoint/frozen_file.h"
#include "server/checkpoint/sharded_state.h"

namespace gradsum {

// A checkpoint whose files match their checksums.
struct StoredCheckpoint {
  std::filesystem::path folder;
  // The model's untrained_hashes are the hashes of `untrained`, and the schema lists the job's
  // unfrozen parameters as trained.
  v1::Checkpoint checkpoint;
  UntrainedBytes untrained;
  // The path of the FrozenFile that the checkpoint depends on, or empty.
  std::filesystem::path frozen;
};

// A run's `checkpoints` folder. See docs/checkpoint-format.md. A table's blocks count as chunks
// here. One thread at a time.
class CheckpointStore {
 public:
  using ChunkSource = std::function<absl::StatusOr<v1::ChunkState>(int64_t chunk)>;
  using ChunkTarget = std::function<absl::Status(int64_t chunk, v1::ChunkState state)>;

  struct WriteOptions {
    // For each untrained tensor, whether it has stayed the same so far, and so may be frozen.
    std::vector<bool> unchanged;
    // How many checkpoints stay, or 0 for all.
    int64_t keep = 0;
  };

  explicit CheckpointStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // The latest whole checkpoint, with a warning for each later one that is damaged or half written.
  // Nothing if none was ever finished. kInvalidArgument if all are damaged, or the latest has a
  // newer format. Changes no file, except to undo a replacement that a crash cut short.
  absl::StatusOr<std::optional<StoredCheckpoint>> FindLatest();

  // Call it once training goes on from `steps`. Removes half-written checkpoints, and renames later
  // ones, which FindLatest found damaged, so that they neither count nor are lost.
  absl::Status SetAsideAfter(int64_t steps);

  // Writes a checkpoint whole or not at all, asking for each chunk at most once and in order. Only
  // then points `best` at position.best, and prunes. kAborted if a weight is not finite.
  //
  // A `snapshot` has been read up to its first parameter, by UntrainedCache. The rest of it gives
  // the parameters and their optimizer's state, and `source` then gives only the tables.
  //
  // If the step has a checkpoint already and neither comes from a snapshot, their tensors are the
  // same, and only the manifest is replaced. Otherwise the whole folder is replaced.
  absl::StatusOr<std::filesystem::path> Write(const v1::Checkpoint& checkpoint,
                                              const UntrainedBytes& untrained,
                                              const ShardedState& sharded,
                                              const ChunkSource& source,
                                              const WriteOptions& options,
                                              SnapshotSource* snapshot = nullptr);

  // Keeps the last `keep` checkpoints up to `latest`. Also keeps the best step, the target of
  // `best`, later steps, and links that the user made to checkpoints elsewhere. A failure is only a
  // warning.
  void Prune(const v1::Position& latest, int64_t keep);

  // Gives `target` each chunk that the shards store, in order. The partition has the checkpoint's
  // parameters in any order.
  static absl::Status ReadChunks(const StoredCheckpoint& stored, const ShardedState& sharded,
                                 const ChunkTarget& target);

 private:
  std::filesystem::path folder_;
  FrozenFile frozen_;
};

}  // namespace gradsum
