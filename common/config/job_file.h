#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "gradsum/v1/job.pb.h"

namespace gradsum {

// Reads a job file, applies `overrides` ("optimizer.lr=3e-4") and fills in every default.
// Any error is kInvalidArgument and starts with the file and line, or with the override.
absl::StatusOr<v1::Job> LoadJob(const std::filesystem::path& path,
                                const std::vector<std::string>& overrides);

// How the text from JobToYaml starts.
inline constexpr char kWrittenJobMark[] = "# Relative paths refer to ";

// The job as YAML that LoadJob reads back to the same settings.
std::string JobToYaml(const v1::Job& job);

// The keys at the top of a job file.
std::vector<std::string> JobKeys();

}  // namespace gradsum
