#pragma once

#include "tests/end_to_end/harness/job.h"
#include "tests/end_to_end/harness/results.h"

namespace gradsum::test {

// Runs an unshuffled job as a plain LibTorch loop on whole batches. It shares the models and data
// with the test tasks, and no code with gradsum.
Results TrainOnOneDevice(const Job& job);

}  // namespace gradsum::test
