#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace gradsum {

// How far training has come, as a task sees it.
struct TrainingProgress {
  int64_t steps_done = 0;
  int64_t epochs_done = 0;
  // Unknown until the task has built its data sets.
  std::optional<int64_t> steps_per_epoch;
  std::optional<int64_t> total_steps;
  // The last step's line of metrics.jsonl, without its times. Empty before the first step, and
  // while samples are loaded.
  std::string record;
  // True on one device, and never in a call that only tries the task out.
  bool is_leader = false;
  // These two are set only in the hooks that follow an update or an evaluation.
  bool evaluation_is_next = false;
  bool training_is_done = false;

  bool operator==(const TrainingProgress&) const = default;
};

}  // namespace gradsum
