#pragma once

#include <string>

#include "common/job/setting.h"
#include "gradsum/v1/job.pb.h"

namespace gradsum {

// The job's `optimizer` map, with torch.optim's defaults and checks. Throws InputError.
v1::Optimizer ReadOptimizer(const Setting& section);

// The lines below `optimizer:`.
std::string OptimizerToYaml(const v1::Optimizer& optimizer);

// As a job file has it.
std::string AlgorithmName(v1::Algorithm id);

}  // namespace gradsum
