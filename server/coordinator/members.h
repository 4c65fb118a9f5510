#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "gradsum/v1/coordinator.pb.h"
#include "server/coordinator/load_balancer.h"
#include "server/coordinator/model_state_store.h"

namespace gradsum {

struct WorkerInfo {
  // hello -> kLoading -> loaded -> kLoaded -> (shards are ready) -> kSettingUp -> done -> kReady
  enum class State : uint8_t { kLoading, kLoaded, kSettingUp, kReady };

  // "worker 2 (node7: gpu 0, gpu 1)"
  std::string name;
  int number = 0;
  std::string host;
  // Its --root is not the job file's folder.
  bool has_other_root = false;
  // When it last sent or was sent anything.
  absl::Duration active_at;
  std::vector<DeviceStats> devices;
  State state = State::kLoading;
  // The part of loading that may rightly take hours is over.
  bool has_built_task = false;
  // It gets no new work, and is let go once it has finished what it has.
  bool leaving = false;
  v1::Description description;
  // Known from its first assignment on.
  std::optional<ModelStateStore::Versions> state_versions;
  // As in v1::Assignment.
  uint64_t last_counted = 0;
  // If not 0, the worker gets no new work until it has answered this attempt, even a dropped one.
  uint64_t unanswered = 0;
};

struct ShardInfo {
  std::string name;
  v1::Endpoint endpoint;
  bool ready = false;
};

}  // namespace gradsum
