#pragma once

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "common/config/job_file.h"
#include "tests/support/scratch_dir.h"

namespace gradsum::test {

// Four lines, so whatever a test appends starts on line 5.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): tests join it to literals with +.
inline const std::string kMinimalJob = "task: t\nbatch_size: 8\nepochs: 2\noptimizer: sgd\n";

// Runs each test in a scratch folder, which is also its home folder.
class JobFixture : public testing::Test {
 protected:
  using Overrides = std::vector<std::string>;

  JobFixture() {
    if (const char* home = std::getenv("HOME")) old_home_ = home;
    setenv("HOME", folder().c_str(), /*replace=*/1);
    std::filesystem::current_path(folder());
  }

  ~JobFixture() override {
    std::filesystem::current_path(old_folder_);
    old_home_ ? setenv("HOME", old_home_->c_str(), /*replace=*/1) : unsetenv("HOME");
  }

  std::filesystem::path folder() const { return std::filesystem::canonical(scratch_.path()); }

  void Write(const std::string& name, const std::string& text) const { scratch_.Write(name, text); }

  v1::Job Load(const std::string& text, const Overrides& overrides = {}) const {
    Write("job.yaml", text);
    const absl::StatusOr<v1::Job> job = LoadJob("job.yaml", overrides);
    EXPECT_TRUE(job.ok()) << job.status();
    return job.value_or(v1::Job());
  }

  std::string Error(const std::string& text, const Overrides& overrides = {}) const {
    Write("job.yaml", text);
    const absl::Status status = LoadJob("job.yaml", overrides).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
    return std::string(status.message());
  }

  // Comparable text of all but where the job came from.
  static std::string Settings(v1::Job job) {
    job.clear_origins();
    job.clear_folder();
    return job.DebugString();
  }

 private:
  ScratchDir scratch_;
  std::filesystem::path old_folder_ = std::filesystem::current_path();
  std::optional<std::string> old_home_;
};

}  // namespace gradsum::test
