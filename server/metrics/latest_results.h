#pragma once

#include <absl/time/time.h>

#include "gradsum/v1/status.pb.h"
#include "server/metrics/record.h"

namespace gradsum {

// Keeps the last step, the last evaluation and the totals over all steps, for a JobStatus.
class LatestResults {
 public:
  void Note(const Record& record, absl::Time now);
  void AddTo(v1::JobStatus& status) const;

 private:
  struct Timed {
    Record record;
    absl::Time time;
  };

  Timed step_;
  Timed evaluation_;
  int64_t samples_ = 0;
  int64_t skipped_steps_ = 0;
  int64_t bytes_sent_ = 0;
  StepSeconds seconds_;
};

}  // namespace gradsum
