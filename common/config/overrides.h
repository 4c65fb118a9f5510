#pragma once

#include <string>
#include <vector>

#include "common/config/setting.h"

namespace gradsum {

// Applies each "dotted.key=VALUE" to the job's map, in order. Afterwards `optimizer` and `schedule`
// are maps even where they were given as bare names. Throws InputError.
void ApplyOverrides(const std::vector<std::string>& overrides, Setting& job);

}  // namespace gradsum
