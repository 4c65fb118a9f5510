#pragma once

#include <chrono>
#include <filesystem>
#include <fstream>
#include <thread>
#include <utility>

namespace gradsum::test {

// Lets a test hold a task, in another process, at a known point of a job.
class Gate {
 public:
  explicit Gate(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // The task's side.
  void Pass(std::chrono::milliseconds patience) const {
    Touch("gate.reached");
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (!exists(folder_ / "gate.open") && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }

  // The test's side.
  bool Reached() const { return exists(folder_ / "gate.reached"); }
  void Open() const { Touch("gate.open"); }

 private:
  void Touch(const char* name) const { const std::ofstream file(folder_ / name); }

  std::filesystem::path folder_;
};

}  // namespace gradsum::test
