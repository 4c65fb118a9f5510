#include "common/config/parameter_groups.h"

#include <fnmatch.h>

#include <set>

namespace gradsum {
namespace {

const v1::ParameterGroup* GroupOf(const v1::Optimizer& optimizer, const v1::TensorSpec& parameter) {
  for (const v1::ParameterGroup& group : optimizer.groups()) {
    for (const std::string& name : parameter.names()) {
      if (fnmatch(group.match().c_str(), name.c_str(), FNM_NOESCAPE) == 0) return &group;
    }
  }
  return nullptr;
}

Rule RuleOf(const v1::Optimizer& optimizer, const v1::ParameterGroup* group) {
  if (group == nullptr) return {optimizer.algorithm(), &optimizer.defaults()};
  const bool has_own = group->algorithm() != v1::ALGORITHM_UNSPECIFIED;
  return {has_own ? group->algorithm() : optimizer.algorithm(), &group->settings()};
}

}  // namespace

Rule RuleFor(const v1::Optimizer& optimizer, const v1::TensorSpec& parameter) {
  return RuleOf(optimizer, GroupOf(optimizer, parameter));
}

std::vector<Rule> AllRules(const v1::Optimizer& optimizer) {
  std::vector<Rule> rules = {RuleOf(optimizer, nullptr)};
  for (const v1::ParameterGroup& group : optimizer.groups()) {
    rules.push_back(RuleOf(optimizer, &group));
  }
  return rules;
}

std::vector<std::string> UnusedGroups(const v1::Optimizer& optimizer, const v1::Schema& schema) {
  std::set<const v1::ParameterGroup*> used;
  for (const v1::TensorSpec& parameter : schema.parameters()) {
    used.insert(GroupOf(optimizer, parameter));
  }
  // A frozen parameter may be trained later.
  for (const v1::TensorSpec& untrained : schema.untrained()) {
    used.insert(GroupOf(optimizer, untrained));
  }
  for (const v1::Table& table : schema.tables()) used.insert(GroupOf(optimizer, table.tensor()));
  std::vector<std::string> unused;
  for (const v1::ParameterGroup& group : optimizer.groups()) {
    if (!used.contains(&group)) unused.push_back(group.match());
  }
  return unused;
}

}  // namespace gradsum
