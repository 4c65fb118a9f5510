#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "server/coordinator/commands.h"
#include "tests/simulation/replica.h"
#include "tests/simulation/schedule.h"

namespace gradsum::simulation {

// What outlives the server.
struct Disk {
  // As RunFolder::RewindTo.
  void RewindTo(const TrainingBegins& begins, uint64_t incarnation, Schedule& schedule);
  void Flush() { flushed = log.size(); }
  // What a crash does to the records that were still on their way to the file.
  void LoseRecords(Schedule& schedule);

  int64_t logged_steps() const { return log.empty() ? 0 : log.back().step; }
  int64_t saved_steps() const { return checkpoint ? checkpoint->checkpoint.position().steps() : 0; }
  // Whether the run has taken back a step of `replica`. It doesn't rely on `lineage`.
  bool IsRolledBack(const Replica& replica) const;

  std::vector<Record> log;
  size_t flushed = 0;
  Lineage lineage;
  std::optional<StoredCheckpoint> checkpoint;
  // The checkpoint's share of the shards' state, by part, and of the workers'.
  std::map<int, v1::ChunkState> checkpoint_chunks;
  Replica checkpoint_replica;
  std::optional<Weights> model;

  uint64_t incarnations = 0;
  // For each incarnation that has trained, the last of its steps that may still be the run's.
  std::map<uint64_t, int64_t> last_step_kept;
};

}  // namespace gradsum::simulation
