#pragma once

#include <string>
#include <vector>

#include "gradsum/v1/job.pb.h"
#include "gradsum/v1/model.pb.h"

namespace gradsum {

// The settings, inside `optimizer`, of the first group that matches any of the parameter's names,
// or else the defaults.
const v1::Hyperparameters& SettingsFor(const v1::Optimizer& optimizer,
                                       const v1::TensorSpec& parameter);

// The globs of the groups that SettingsFor gives to no parameter.
std::vector<std::string> UnusedGroups(const v1::Optimizer& optimizer, const v1::Schema& schema);

}  // namespace gradsum
