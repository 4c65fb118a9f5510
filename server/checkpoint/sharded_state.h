#pragma once

#include <string>
#include <vector>

#include "common/config/consistency.h"
#include "common/config/optimizer_state.h"

namespace gradsum {

// Whether the task's optimizer updates the parameters. The job's, if any, is then for the tables.
inline bool HasOwnOptimizer(const v1::Job& job) {
  return !job.has_optimizer() || job.optimizer_is_for_tables();
}

// How the trained parameters and tables are held now. A checkpoint's files don't depend on it.
struct ShardedState {
  static ShardedState Of(const v1::Job& job, const v1::Partition& partition) {
    const v1::Optimizer optimizer = ShardOptimizer(job);
    ShardedState state = {.partition = partition, .has_own_optimizer = HasOwnOptimizer(job)};
    if (!state.has_own_optimizer) state.array_names = StateNames(optimizer, partition.schema());
    for (const v1::Table& table : partition.schema().tables()) {
      state.table_array_names.push_back(StateNames(optimizer, table));
    }
    for (const v1::TensorSpec& parameter : partition.schema().parameters()) {
      state.initial_states.push_back(InitialState(RuleFor(optimizer, parameter)));
    }
    return state;
  }

  // The names of the optimizer's arrays for `tensor`, an index into ShardedTensors.
  const std::vector<std::string>& ArraysOf(int tensor) const {
    const int table = tensor - partition.schema().parameters_size();
    return table < 0 ? array_names : table_array_names[table];
  }

  v1::Partition partition;
  // The optimizer's arrays, in the order that they follow the weights in a ChunkState.
  std::vector<std::string> array_names;
  std::vector<std::vector<std::string>> table_array_names;
  // For each parameter: what its arrays hold before its first update.
  std::vector<double> initial_states;
  // The parameters then have neither arrays nor step counts.
  bool has_own_optimizer = false;
};

}  // namespace gradsum
