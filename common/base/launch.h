#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include <absl/status/status.h>

namespace gradsum {

// What a process is started with.
struct Launch {
  // Call this early: a task's code may change any of the fields.
  static Launch OfThisProcess();

  // Replaces this process, keeping its id and `files`. Returns only on failure.
  absl::Status Exec() const;

  std::filesystem::path program;
  // The command line, starting with the program's name.
  std::vector<std::string> words;
  std::vector<std::string> environment;
  std::filesystem::path folder;
  // The open descriptors.
  std::set<int> files;
};

}  // namespace gradsum
