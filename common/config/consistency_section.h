#pragma once

#include <string>

#include "common/config/setting.h"
#include "gradsum/v1/job.pb.h"

namespace gradsum {

// Adds `consistency`, a mode's name or a map, to a job that has all else. Throws InputError.
void ReadConsistency(const Setting& section, v1::Job& job);

// What follows `consistency:`, up to and including the last line break.
std::string ConsistencyToYaml(const v1::Consistency& consistency);

}  // namespace gradsum
