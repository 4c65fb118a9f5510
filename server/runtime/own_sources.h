#pragma once

#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <utility>

#include "common/protocol/agreement.h"

namespace gradsum {

// RunIdentity::own_source for the job file's folder.
class OwnSources {
 public:
  explicit OwnSources(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // A file that has been edited since the start may be newer than what a worker has loaded.
  std::optional<std::string> operator()(const std::string& name) const {
    const std::filesystem::path relative = std::filesystem::path(name).lexically_normal();
    const std::filesystem::path path = folder_ / relative;
    std::error_code absent;
    if (relative.extension() != ".py" || relative.is_absolute() || *relative.begin() == ".." ||
        !is_regular_file(path, absent) || last_write_time(path, absent) > started_) {
      return std::nullopt;
    }
    std::ostringstream text;
    if (!(text << std::ifstream(path, std::ios::binary).rdbuf())) return std::nullopt;
    return SourceChecksum(text.str());
  }

 private:
  std::filesystem::path folder_;
  std::filesystem::file_time_type started_ = std::filesystem::file_time_type::clock::now();
};

}  // namespace gradsum
