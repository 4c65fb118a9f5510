#pragma once

#include <map>
#include <string>
#include <vector>

#include "worker/verify/probe.h"
#include "worker/verify/rounding.h"

namespace gradsum {

// The largest difference that one loss or gradient showed.
struct Difference {
  std::string name;
  // Negative if it was never finite in a whole batch.
  double largest = -1;
  // The split that showed it.
  Parts parts;
  // A loss's two values there.
  double whole = 0;
  double split = 0;
  bool random = false;
  bool beyond_rounding = false;
};

// How a task's batches came out whole and split, in the mode that its model was in.
struct Comparison {
  bool Agrees() const;
  int RandomCount() const;

  std::vector<Difference> losses;
  // In the model's order.
  std::vector<Difference> gradients;
  // The first split that failed though its whole batch ran, and how.
  Parts failed_parts;
  Measurement failure;
  // Not OK if Task::Counts disagrees with the step.
  absl::Status counts;
};

// Null if all are within rounding.
const Difference* FirstBeyondRounding(const std::vector<Difference>& differences);

// Throws if the task fails on a whole batch.
Comparison Compare(Probe& probe, const std::vector<SampleRequest>& batches,
                   const Tolerance& tolerance);

}  // namespace gradsum
