#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace gradsum {

namespace v1 {
class Job;
}

// The job's `args`, as a C++ task reads them. A getter with no fallback requires its key. Every
// error is an InputError that starts with the file and line of the key.
class TaskArgs {
 public:
  explicit TaskArgs(const v1::Job& job);

  // Refuses any other key, with a suggestion. Call it first, so a typo isn't reported as missing.
  void Allow(const std::vector<std::string>& keys) const;

  bool Has(const std::string& key) const;
  bool Bool(const std::string& key, std::optional<bool> fallback = {}) const;
  int64_t Int(const std::string& key, std::optional<int64_t> fallback = {}) const;
  double Double(const std::string& key, std::optional<double> fallback = {}) const;
  std::string String(const std::string& key, std::optional<std::string> fallback = {}) const;
  std::vector<int64_t> Ints(const std::string& key,
                            std::optional<std::vector<int64_t>> fallback = {}) const;
  std::string Choice(const std::string& key, const std::vector<std::string>& choices,
                     std::optional<std::string> fallback = {}) const;

  // Expands `~`, and resolves a relative path against the job's folder.
  std::filesystem::path Path(const std::string& key) const;

  // Throws "job.yaml:3: args.KEY PROBLEM", for a check of the task's own.
  [[noreturn]] void Refuse(const std::string& key, const std::string& problem) const;

 private:
  struct Values;
  std::shared_ptr<const Values> values_;
};

}  // namespace gradsum
