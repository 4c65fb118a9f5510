#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include <absl/time/time.h>

namespace gradsum {

namespace v1 {
class Report;
}

// Where a step's time went, as the mean over its devices. The parts add up to the whole.
struct StepSeconds {
  double data = 0;
  double compute = 0;
  // Pushing, updating and pulling, as far as that didn't overlap compute.
  double network = 0;
  // Waiting for other devices.
  double wait = 0;

  double Total() const { return data + compute + network + wait; }
};

// One committed step or one evaluation. It holds only scalars, already added up over the whole
// batch, so no log can be handed a tensor.
struct Record {
  bool evaluation = false;
  // The evaluation before a run's first step.
  bool at_start = false;
  // Both from 1. An evaluation has the step and epoch of the step before it, or 0 if there is none.
  int64_t step = 0;
  int64_t epoch = 0;
  int64_t samples = 0;
  int workers = 0;
  double loss = 0;
  // Unweighted.
  std::map<std::string, double> losses;
  std::map<std::string, double> metrics;

  // Training only.
  double lr = 0;
  double grad_norm = 0;
  bool skipped = false;
  // 0 unless the job is in fp16.
  double loss_scale = 0;
  StepSeconds seconds;
  int64_t bytes_sent = 0;
  // The number of BatchNorm exchanges.
  int exchanges = 0;
  // In async mode: the batch's place in the plan, from 1, and how many steps came between the
  // weights that its gradient was computed on and those that it was applied to.
  int64_t batch = 0;
  int64_t staleness = 0;

  // Set if the task has been told a time, which the log must then have too.
  std::optional<absl::Time> time;
  // A member that took part.
  int64_t member = 0;
  // In local mode a round's records come together. The last record has the earlier steps' seconds.
  bool round_goes_on = false;
  double earlier_seconds = 0;
};

// The samples, losses and metrics of a report that covers a whole batch or evaluation set.
Record ToRecord(const v1::Report& report);

}  // namespace gradsum
