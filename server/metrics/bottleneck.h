#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "server/metrics/record.h"

namespace gradsum {

// Watches where the steps' time goes, and names the remedy when anything but compute dominates.
class Bottleneck {
 public:
  struct Facts {
    int shards = 1;
    bool lossy_wire = false;
    bool clips = false;
    bool local = false;
  };

  explicit Bottleneck(Facts facts) : facts_(facts) {}

  // Gives advice at most once.
  std::optional<std::string> Note(const Record& step);

 private:
  std::string NetworkRemedy(const Record& step) const;

  Facts facts_;
  int64_t steps_ = 0;
  bool has_spoken_ = false;
  // Sums over the current stretch of steps.
  int64_t stretch_steps_ = 0;
  StepSeconds stretch_;
};

}  // namespace gradsum
