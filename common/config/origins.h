#pragma once

#include <string>

// The keys of Job.origins that describe one of the task's arguments.

#include "gradsum/v1/job.pb.h"

namespace gradsum {

// Where the argument was set.
inline std::string ArgOriginKey(const std::string& arg) { return "args." + arg; }

// How a number or boolean was written. JSON alone would turn the folder 2024_01 into 202401.
inline std::string ArgSpellingKey(const std::string& arg) { return "spelling.args." + arg; }

// Where the job's `key` was set, such as "job.yaml:3".
inline std::string OriginOf(const v1::Job& job, const std::string& key) {
  const auto origin = job.origins().find(key);
  return origin != job.origins().end() ? origin->second : key;
}

}  // namespace gradsum
