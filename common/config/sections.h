#pragma once

#include <string>
#include <vector>

#include "common/config/setting.h"
#include "gradsum/v1/job.pb.h"

// The sections of a job file, each defined in its own *_section.cc. A Read function throws
// InputError. A ToYaml function returns what follows the section's colon, up to and including the
// last line break.

namespace gradsum {

// Sets the job's args_json, with sorted keys, and the arguments' origins.
void ReadArgs(const Setting& section, v1::Job& job);
std::string ArgsToYaml(const v1::Job& job);

// With torch.optim's defaults and checks.
v1::Optimizer ReadOptimizer(const Setting& section);
std::string OptimizerToYaml(const v1::Optimizer& optimizer);
// The algorithm's name in a job file.
std::string AlgorithmName(v1::Algorithm id);

// Settings that the schedule's decay doesn't take stay zero.
v1::Schedule ReadSchedule(const Setting& section);
std::string ScheduleToYaml(const v1::Schedule& schedule);

// The section is a map, true or false. False leaves every field zero.
v1::Checkpointing ReadCheckpointing(const Setting& section);
std::string CheckpointingToYaml(const v1::Checkpointing& settings);

// The `min` or `max` entry of a map, which may also have `other_keys`.
v1::BestRule ReadBestRule(const Setting& section, std::vector<std::string> other_keys = {});
std::string FormatBestRule(const v1::BestRule& rule);

v1::Evaluation ReadEvaluation(const Setting& section);
std::string EvaluationToYaml(const v1::Job& job);

v1::EarlyStop ReadEarlyStop(const Setting& section);
std::string EarlyStopToYaml(const v1::Job& job);

// Adds `consistency` to a job that has all else.
void ReadConsistency(const Setting& section, v1::Job& job);
std::string ConsistencyToYaml(const v1::Consistency& consistency);

}  // namespace gradsum
