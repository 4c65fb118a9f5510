#pragma once

#include <string>

#include "common/job/setting.h"
#include "gradsum/v1/job.pb.h"

namespace gradsum {

// Reads `init`: a path, or a map with `path`, `key`, `prefix` and `skip`. Throws InputError.
void ReadInit(const Setting& section, v1::Job& job);

// Its value, on one line.
std::string InitToYaml(const std::string& path, const v1::InitOptions& options);

}  // namespace gradsum
