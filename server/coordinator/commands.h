#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include <absl/status/status.h>

#include "common/step/protocol.h"
#include "gradsum/v1/coordinator.pb.h"
#include "server/checkpoint/checkpoint_store.h"
#include "server/metrics/bottleneck.h"
#include "server/metrics/record.h"

namespace gradsum {

// Names one worker's or shard's stream, and is never used again. Later members have larger ones.
using MemberId = int64_t;

// What the coordinator asks of the process around it.

struct TellWorker {
  MemberId worker = 0;
  v1::WorkResponse message;
};

struct TellShard {
  MemberId shard = 0;
  v1::ServeResponse message;
};

// A line for the user.
struct Notice {
  std::string text;
  bool warning = false;
};

// Whatever the run folder holds from after `position` is void from now on.
struct TrainingBegins {
  int64_t total_steps = 0;
  int64_t total_epochs = 0;
  v1::Position position;
  Bottleneck::Facts facts;
};

// Write the checkpoint that the job resumes from to the shards, as `version`.
struct RestoreShards {
  uint64_t version = 0;
  v1::WorkerSetup setup;
};

// The shards hold `version`. Write it while training goes on, then call OnCheckpointEnded.
struct WriteCheckpoint {
  uint64_t version = 0;
  v1::WorkerSetup setup;
  KeptBytes kept;
  v1::Checkpoint checkpoint;
};

// Write the final model, then call End.
struct SaveModel {
  uint64_t version = 0;
  v1::WorkerSetup setup;
  KeptBytes kept;
};

// The same, from the checkpoint that the job resumes from.
struct SaveModelFromCheckpoint {};

// The work that takes long, and so can't be done between two events.
using Chore = std::variant<RestoreShards, WriteCheckpoint, SaveModel, SaveModelFromCheckpoint>;

// The last command is a Parting, to be passed on to every member. With `rejoin`, a new coordinator
// should take over from the last checkpoint.
using Command = std::variant<TellWorker, TellShard, Notice, TrainingBegins, Record, Chore, Parting>;
using Commands = std::vector<Command>;

}  // namespace gradsum
