#pragma once

#include <string>

#include "worker/verify/comparison.h"

namespace gradsum {

// Lines with the largest difference of each loss and metric, and of the worst gradients.
std::string FormatTable(const Comparison& comparison);

}  // namespace gradsum
