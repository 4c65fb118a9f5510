#pragma once

#include <string_view>

namespace gradsum {

// What to write in a job file in place of a key that other trainers have. Null for any other key.
const char* AdviceOnForeignKey(std::string_view key);

}  // namespace gradsum
