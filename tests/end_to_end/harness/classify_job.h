#pragma once

#include <filesystem>

#include "tests/support/scratch_dir.h"

namespace gradsum::test {

inline constexpr int kClassifyEpochs = 5;
inline constexpr int kClassifyTrainImages = 100;
inline constexpr int kClassifyEvalImages = 41;

// Writes FOLDER/job.yaml, whose path it returns, and in FOLDER/data IDX files that are easy to
// learn.
std::filesystem::path WriteClassifyJob(const ScratchDir& dir, const std::filesystem::path& folder);

}  // namespace gradsum::test
