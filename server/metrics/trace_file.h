#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <string>

#include <absl/status/statusor.h>
#include <nlohmann/json_fwd.hpp>

#include "gradsum/v1/step.pb.h"

namespace gradsum {

// Writes the job's spans in Chrome's JSON trace format, which Perfetto opens. The file is whole
// after each call. Not thread-safe.
class TraceFile {
 public:
  // Perfetto holds a trace in the browser's memory.
  static constexpr int64_t kMostBytes = 256 << 20;

  static absl::StatusOr<std::unique_ptr<TraceFile>> Create(const std::filesystem::path& path);

  // `spans` have come from `process` at `now`, on this host's steady clock. An error is given once,
  // and means that the trace ends here.
  absl::Status Add(const std::string& process, const v1::Spans& spans, int64_t now);

 private:
  struct Lane {
    size_t id = 0;
    // The end of the spans in earlier messages.
    double end = 0;
  };
  struct Process {
    size_t id = 0;
    // Added to the process's times to get ours: the least time that any message seemed to take.
    double offset = 0;
    std::map<std::string, Lane> lanes;
  };

  explicit TraceFile(const std::filesystem::path& path);
  void Write(const nlohmann::json& event);
  absl::Status Finish();

  const std::filesystem::path path_;
  const int64_t start_;
  std::ofstream file_;
  int64_t bytes_ = 0;
  size_t lanes_ = 0;
  bool ended_ = false;
  std::map<std::string, Process> processes_;
};

}  // namespace gradsum
