#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "worker/verify/probe.h"

namespace gradsum {

// Some samples, and the ways to cut them that are compared with one call on all.
struct Trial {
  SampleRequest whole;
  std::vector<Parts> splits;
  bool with_gradients = true;
};

// The largest difference that one term or gradient showed.
struct Difference {
  // Negative if the term or gradient was never finite in a whole batch.
  double largest = -1;
  // The split that showed the largest difference.
  Parts parts;
  // The term's value on the whole batch, and over that split.
  double whole = 0;
  double split = 0;
  // The values differed by chance, where the draws could not be made the same.
  bool random = false;
  bool beyond_rounding = false;
};

// How a task's batches came out whole and split.
struct Comparison {
  struct Failure {
    Parts parts;
    Measurement measured;
  };

  std::map<TermName, Difference> terms;
  // By parameter, in the order of Replica::trained.
  std::vector<std::pair<std::string, Difference>> gradients;
  // Between the step's total loss, in `split`, and the task's reference loss.
  std::optional<Difference> reference;
  // A loss that is not the same in two calls with the same samples, state and seed.
  std::optional<TermName> unrepeatable;
  // An attribute with a random generator that those calls drew from.
  std::string own_generator;

  // The first whole batch that failed, and the first split that failed though its batch didn't.
  absl::Status whole_failure;
  std::optional<Failure> split_failure;
  // The first split whose parts called other BatchNorm layers than the whole did, and such a layer.
  std::optional<std::pair<Parts, std::string>> other_layers;
  // The calls on parts that were judged.
  std::vector<Measurement::Call> calls;
};

// `on_progress` gets the number of trials that are done, after each measurement.
Comparison Compare(
    Probe& probe, const std::vector<Trial>& trials,
    const std::function<void(size_t)>& on_progress = [](size_t) {});

}  // namespace gradsum
