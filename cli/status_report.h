#pragma once

#include <string>

#include "gradsum/v1/status.pb.h"

namespace gradsum {

// What `gradsum status` prints. Each ends in a newline.
std::string StatusAsText(const v1::JobStatus& job);
std::string StatusAsJson(const v1::JobStatus& job);

}  // namespace gradsum
