#pragma once

#include <string>
#include <vector>

#include "gradsum/v1/job.pb.h"

namespace gradsum {

struct JobChange {
  // The key in the form that --allow-change takes.
  std::string key;
  // Such as "optimizer.lr was 0.1 and is now 0.01".
  std::string text;
};

// What keeps `now` from resuming a run of `before`. Keys that don't decide what a step computes,
// such as the length and `checkpoint`, may change freely, and so may the job file's place.
std::vector<JobChange> IncompatibleChanges(const v1::Job& before, const v1::Job& now);

}  // namespace gradsum
