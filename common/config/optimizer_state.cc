#include "common/config/optimizer_state.h"

#include <algorithm>
#include <set>

namespace gradsum {

std::vector<std::string> StateNames(const Rule& rule) {
  std::vector<std::string> names;
  if (rule.algorithm == v1::ALGORITHM_ADAM || rule.algorithm == v1::ALGORITHM_ADAMW ||
      rule.algorithm == v1::ALGORITHM_SPARSE_ADAM) {
    names = {"exp_avg", "exp_avg_sq"};
  }
  if (rule.algorithm == v1::ALGORITHM_RMSPROP) names = {"square_avg"};
  if (rule.algorithm == v1::ALGORITHM_ADAGRAD) names = {"sum"};
  if (rule.settings->amsgrad()) names.emplace_back("max_exp_avg_sq");
  if (rule.settings->momentum() != 0) names.emplace_back("momentum_buffer");
  if (rule.settings->centered()) names.emplace_back("grad_avg");
  return names;
}

std::vector<std::string> StateNames(const v1::Optimizer& optimizer, const v1::Schema& schema) {
  std::set<Rule> used;
  for (const v1::TensorSpec& spec : schema.parameters()) used.insert(RuleFor(optimizer, spec));
  std::vector<std::string> names;
  for (const Rule& rule : AllRules(optimizer)) {
    if (!used.contains(rule)) continue;
    for (const std::string& name : StateNames(rule)) {
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    }
  }
  return names;
}

std::vector<std::string> StateNames(const v1::Optimizer& optimizer, const v1::Table& table) {
  if (table.frozen()) return {};
  return StateNames(RuleFor(optimizer, table.tensor()));
}

}  // namespace gradsum
