#pragma once

#include <string>

#include "common/config/setting.h"
#include "gradsum/v1/job.pb.h"

namespace gradsum {

// Sets the job's args_json, with sorted keys, and the arguments' origins. Throws InputError.
void ReadArgs(const Setting& section, v1::Job& job);

// What follows `args:`, up to and including the last line break.
std::string ArgsToYaml(const v1::Job& job);

}  // namespace gradsum
