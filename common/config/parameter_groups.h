#pragma once

#include <string>
#include <vector>

#include "gradsum/v1/job.pb.h"
#include "gradsum/v1/model.pb.h"

namespace gradsum {

// How one parameter is updated. `settings` lie inside the job's optimizer.
struct Rule {
  v1::Algorithm algorithm = v1::ALGORITHM_UNSPECIFIED;
  const v1::Hyperparameters* settings = nullptr;

  auto operator<=>(const Rule&) const = default;
};

// The rule of the first group that matches a name of the parameter, or else the optimizer's rule.
Rule RuleFor(const v1::Optimizer& optimizer, const v1::TensorSpec& parameter);

// The optimizer's own rule, then each group's.
std::vector<Rule> AllRules(const v1::Optimizer& optimizer);

// The globs of the groups that RuleFor gives to no parameter or table.
std::vector<std::string> UnusedGroups(const v1::Optimizer& optimizer, const v1::Schema& schema);

}  // namespace gradsum
