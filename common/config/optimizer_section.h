#pragma once

#include <string>

#include "common/config/setting.h"
#include "gradsum/v1/job.pb.h"

namespace gradsum {

// The job's `optimizer` map, with torch.optim's defaults and checks. Throws InputError.
v1::Optimizer ReadOptimizer(const Setting& section);

// The lines below `optimizer:`.
std::string OptimizerToYaml(const v1::Optimizer& optimizer);

// The algorithm's name in a job file.
std::string AlgorithmName(v1::Algorithm id);

}  // namespace gradsum
