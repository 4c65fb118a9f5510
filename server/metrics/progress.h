#pragma once

#include <cstdint>
#include <functional>
#include <ostream>

#include <absl/time/time.h>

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
  };

  Progress(std::ostream& out, Options options, absl::Time start);

  void Show(const Record& record, absl::Time now);

  // Takes the bar, if one is shown, off the screen.
  void Clear();

 private:
};

// Options::columns for standard output.
int StdoutColumns();

}  // namespace gradsum
