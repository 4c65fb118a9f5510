#pragma once

#include <map>
#include <string>

#include <absl/status/statusor.h>

#include "gradsum/v1/job.pb.h"

namespace gradsum {

// The figure of an evaluation that `rule` chooses the best checkpoint by. kInvalidArgument, with
// the choices, if there is none of that name.
absl::StatusOr<double> BestValue(const v1::BestRule& rule, double loss,
                                 const std::map<std::string, double>& losses,
                                 const std::map<std::string, double>& metrics);

}  // namespace gradsum
