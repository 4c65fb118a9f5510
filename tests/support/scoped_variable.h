#pragma once

#include <cstdlib>
#include <optional>
#include <string>
#include <utility>

namespace gradsum::test {

// Sets or unsets an environment variable, and puts it back on destruction.
class ScopedVariable {
 public:
  ScopedVariable(std::string name, const std::optional<std::string>& value)
      : name_(std::move(name)) {
    if (const char* before = std::getenv(name_.c_str())) before_ = before;
    Set(value);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { Set(before_); }

  void Set(const std::optional<std::string>& value) const {
    value ? setenv(name_.c_str(), value->c_str(), /*replace=*/1) : unsetenv(name_.c_str());
  }

 private:
  std::string name_;
  std::optional<std::string> before_;
};

}  // namespace gradsum::test
