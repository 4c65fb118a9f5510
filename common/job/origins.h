#pragma once

#include <string>

// The keys of Job.origins that describe one of the task's arguments.

namespace gradsum {

// Where the argument was set.
inline std::string ArgOriginKey(const std::string& arg) { return "args." + arg; }

// How a number or boolean was written. JSON alone would turn the folder 2024_01 into 202401.
inline std::string ArgSpellingKey(const std::string& arg) { return "spelling.args." + arg; }

}  // namespace gradsum
