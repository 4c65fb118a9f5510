#include "common/config/optimizer_fit.h"

#include <algorithm>
#include <string>

#include "common/base/status.h"
#include "common/config/consistency.h"
#include "common/config/parameter_groups.h"
#include "common/config/scalar.h"
#include "common/config/sections.h"

namespace gradsum {
namespace {

// Empty if the rule takes sparse gradients. Any other rule moves rows that no sample touched.
std::string WhatIsDense(const Rule& rule) {
  std::string name = AlgorithmName(rule.algorithm);
  if (rule.algorithm != v1::ALGORITHM_SGD && rule.algorithm != v1::ALGORITHM_ADAGRAD &&
      rule.algorithm != v1::ALGORITHM_SPARSE_ADAM) {
    return name;
  }
  if (rule.settings->momentum() != 0) return name + " with momentum";
  return rule.settings->weight_decay() != 0 ? name + " with weight_decay" : "";
}

}  // namespace

absl::Status CheckOptimizerFits(const v1::Job& job, const v1::Schema& schema) {
  for (const v1::Table& table : schema.tables()) {
    const std::string& name = table.tensor().names(0);
    if (HasLocalSteps(job)) {
      return BadInput("\"", name, "\" is a gradsum.Embedding, but in local mode each worker ",
                      "trains a whole copy of the model; use nn.Embedding, or another mode");
    }
    if (table.frozen()) continue;
    if (!job.has_optimizer()) {
      return BadInput("\"", name, "\" is a gradsum.Embedding, which the shards train, so the ",
                      "task's own optimizer can't; set table_optimizer in the job, as in ",
                      "`table_optimizer: {name: sparse_adam, lr: 1e-3}`");
    }
    const std::string dense = WhatIsDense(RuleFor(job.optimizer(), table.tensor()));
    if (dense.empty()) continue;
    return BadInput("\"", name, "\" has sparse gradients, which ", dense, " can't take. Use ",
                    "sparse_adam, adagrad or sgd, with no momentum or weight_decay, as in the ",
                    "optimizer's groups: [{match: ", FormatString(name), ", name: sparse_adam}]");
  }
  if (job.optimizer_is_for_tables() && std::ranges::all_of(schema.tables(), &v1::Table::frozen)) {
    return BadInput("table_optimizer is set, but the model trains no gradsum.Embedding; remove it");
  }
  if (!job.has_optimizer() || job.optimizer_is_for_tables()) return absl::OkStatus();
  for (const v1::TensorSpec& parameter : schema.parameters()) {
    if (RuleFor(job.optimizer(), parameter).algorithm != v1::ALGORITHM_SPARSE_ADAM) continue;
    return BadInput("\"", parameter.names(0), "\" has dense gradients",
                    HasLocalSteps(job) ? ", as all parameters have in local mode" : "",
                    ", which sparse_adam can't take. Use adam for it; a group may name its own "
                    "optimizer");
  }
  return absl::OkStatus();
}

}  // namespace gradsum
