#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include <absl/status/status.h>

#include "gradsum/v1/coordinator.pb.h"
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

struct TrainingBegins {
  int64_t total_steps = 0;
  int64_t total_epochs = 0;
};

// Write the final model from the shards and Coordinator::kept, then call Coordinator::End.
struct SaveModel {
  uint64_t version = 0;
  v1::WorkerSetup setup;
};

// The last command: pass `status` on to every member.
struct JobEnds {
  absl::Status status;
};

using Command =
    std::variant<TellWorker, TellShard, Notice, TrainingBegins, Record, SaveModel, JobEnds>;
using Commands = std::vector<Command>;

}  // namespace gradsum
