#pragma once

#include <prometheus/metric_family.h>

#include <vector>

#include "gradsum/v1/status.pb.h"

namespace gradsum {

// The series that docs/watching.md lists. A series with no value yet is left out.
std::vector<prometheus::MetricFamily> ToFamilies(const v1::JobStatus& job);

}  // namespace gradsum
