#pragma once

#include <map>
#include <string>

#include <absl/status/statusor.h>

#include "gradsum/v1/job.pb.h"

namespace gradsum {

// The figure of an evaluation by which `rule` chooses the best checkpoint. kInvalidArgument, with
// the choices, if the evaluation lacks the rule's key.
absl::StatusOr<double> BestValue(const v1::BestRule& rule, double loss,
                                 const std::map<std::string, double>& losses,
                                 const std::map<std::string, double>& metrics);

// The same for the rule of `early_stop`.
absl::StatusOr<double> EarlyStopValue(const v1::BestRule& rule, double loss,
                                      const std::map<std::string, double>& losses,
                                      const std::map<std::string, double>& metrics);

}  // namespace gradsum
