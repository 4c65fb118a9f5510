#pragma once

#include <string>

#include "common/config/setting.h"
#include "gradsum/v1/job.pb.h"

namespace gradsum {

// The job's `checkpoint`: a map, true or false. False leaves every field zero. Throws InputError.
v1::Checkpointing ReadCheckpointing(const Setting& section);

// What follows `checkpoint:`, up to and including the last line break.
std::string CheckpointingToYaml(const v1::Checkpointing& settings);

}  // namespace gradsum
