#pragma once

#include "worker/task/registry.h"

namespace gradsum::test {

// Adds `tagger`, which has every kind of loss term and parameter, and `regression`, a plain task
// whose Knobs plant faults.
void AddTestTasks(TaskRegistry& tasks);

// Adds `normed`, which has BatchNorm and predictions. Where this variable is set, its process kills
// itself in the middle of the second step's forward.
inline constexpr char kDieBetweenLayers[] = "GRADSUM_TEST_DIE_BETWEEN_LAYERS";
void AddNormedTask(TaskRegistry& tasks);

// Adds `ratings`, which has a table on the shards and a sparse one.
void AddRatingsTask(TaskRegistry& tasks);

// Adds `own_optimizer`, which has optimizers, schedulers and every hook, and `unnamed_state`, which
// is the same but doesn't name its home-made optimizer's state.
void AddOwnOptimizerTasks(TaskRegistry& tasks);

// Adds `neighbours`, which has a whole-batch loss.
void AddNeighboursTask(TaskRegistry& tasks);

}  // namespace gradsum::test
