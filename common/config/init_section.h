#pragma once

#include <string>

#include "common/config/setting.h"
#include "gradsum/v1/job.pb.h"

namespace gradsum {

// Reads `init`: a path, or a map with `path`, `key`, `prefix` and `skip`. Throws InputError.
void ReadInit(const Setting& section, v1::Job& job);

// The value of `init`, on one line.
std::string InitToYaml(const std::string& path, const v1::InitOptions& options);

}  // namespace gradsum
