#pragma once

#include <string>

#include "common/config/setting.h"
#include "gradsum/v1/job.pb.h"

namespace gradsum {

// The job's `schedule` map. Settings that its decay doesn't take stay zero. Throws InputError.
v1::Schedule ReadSchedule(const Setting& section);

// The lines below `schedule:`.
std::string ScheduleToYaml(const v1::Schedule& schedule);

}  // namespace gradsum
