#include "common/job/parameter_groups.h"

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

}  // namespace

const v1::Hyperparameters& SettingsFor(const v1::Optimizer& optimizer,
                                       const v1::TensorSpec& parameter) {
  const v1::ParameterGroup* group = GroupOf(optimizer, parameter);
  return group != nullptr ? group->settings() : optimizer.defaults();
}

std::vector<std::string> UnusedGroups(const v1::Optimizer& optimizer, const v1::Schema& schema) {
  std::set<const v1::ParameterGroup*> used;
  for (const v1::TensorSpec& parameter : schema.parameters()) {
    used.insert(GroupOf(optimizer, parameter));
  }
  std::vector<std::string> unused;
  for (const v1::ParameterGroup& group : optimizer.groups()) {
    if (!used.contains(&group)) unused.push_back(group.match());
  }
  return unused;
}

}  // namespace gradsum
