#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "server/metrics/pace.h"
#include "server/metrics/record.h"

namespace gradsum {

// Shows a person how the job is going: a bar on a terminal, and occasional plain lines elsewhere.
// Not thread-safe.
class Progress {
 public:
  struct Options {
    int64_t total_steps = 0;
    int64_t total_epochs = 0;
    // The terminal's current width, or 0 if the stream is no terminal.
    std::function<int()> columns;
    // How many steps and epochs lie between evaluations. 0 turns either off.
    int64_t steps_per_evaluation = 0;
    int64_t epochs_per_evaluation = 1;
  };

  Progress(std::ostream& out, Options options, absl::Time start);

  void Show(const Record& record, absl::Time now);

  // Takes the bar, if one is shown, off the screen.
  void Clear();

  // Both are empty until a step has taken any time.
  std::optional<double> SamplesPerSecond() const { return pace_.SamplesPerSecond(); }
  std::optional<absl::Duration> TimeLeft(int64_t step, int64_t epoch) const;

 private:
  void ShowStep(const Record& record, absl::Time now);
  void ShowEvaluation(const Record& record, absl::Time now);
  std::vector<std::string> Facts(const Record& step) const;

  std::ostream& out_;
  Options options_;
  Pace pace_;
  // Sums in which a step's weight fades with each later step.
  double loss_sum_ = 0;
  double loss_weight_ = 0;
  int64_t skipped_steps_ = 0;
  absl::Time last_shown_ = absl::InfinitePast();
  bool bar_on_screen_ = false;
};

// Options::columns for standard output.
int StdoutColumns();

}  // namespace gradsum
