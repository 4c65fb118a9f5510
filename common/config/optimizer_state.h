#pragma once

#include <string>
#include <vector>

#include "common/config/parameter_groups.h"

// torch.optim's names for the arrays that an optimizer keeps beside the weights.

namespace gradsum {

std::vector<std::string> StateNames(const Rule& rule);

// Every array that any of schema.parameters needs. Each parameter has room for all the arrays.
std::vector<std::string> StateNames(const v1::Optimizer& optimizer, const v1::Schema& schema);

std::vector<std::string> StateNames(const v1::Optimizer& optimizer, const v1::Table& table);

// What each element of a state array starts as.
inline double InitialState(const Rule& rule) { return rule.settings->initial_accumulator_value(); }

}  // namespace gradsum
