#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>
#include <absl/status/status.h>

#include "gradsum/v1/step.pb.h"
#include "worker/task/step_result.h"

namespace gradsum {

struct TermName {
  bool is_metric = false;
  std::string name;

  // Such as `loss "tokens"`.
  std::string Label() const { return (is_metric ? "metric \"" : "loss \"") + name + '"'; }
  auto operator<=>(const TermName&) const = default;
};

// A report's losses, and then its metrics.
std::map<TermName, const v1::Term*> TermsOf(const v1::Report& report);

// Differs between two calls if a scalar loss has gained or lost a part.
std::string ScalarLossGraphs(const StepResult& result);

// What some calls of a task's step came to, added up as in training.
struct Measurement {
  struct Call {
    v1::Report report;
    // These two fields are as in StepResult.
    std::vector<double> other_divisors;
    std::vector<AttributeChange> attributes;
    // How the call's scalar losses were put together. See ScalarLossGraphs.
    std::string graphs;
    // See FixedBatchNorm::TakeLayers.
    std::vector<std::string> norm_layers;
    // The state of the generators that are not LibTorch's, after collate and after the step.
    std::pair<uint64_t, uint64_t> other_generators;
  };

  // A term that no call returned has no name, and a total and a count of 0.
  v1::Term TermOf(const TermName& name) const;
  double Value(const TermName& name) const;

  // If a call failed, the error and that call's size. The rest is then incomplete.
  absl::Status status;
  int64_t failed_size = 0;

  v1::Report sum;
  std::vector<Call> calls;
  // The terms that were given as one number.
  std::set<TermName> scalars;
  // The terms that the whole-batch loss gave.
  std::set<TermName> batch_terms;
  // As in StepResult, over all calls.
  std::map<std::string, int> mean_sites;
  // Each trained parameter's gradient, if gradients were asked for. Undefined stands for zero.
  std::vector<at::Tensor> gradients;
};

// How far the split's value is from the whole's, for each term that is finite in the whole.
std::map<TermName, double> TermDifferences(const Measurement& whole, const Measurement& split);

// As TermDifferences, for each gradient, by its norm. NaN where the whole's is not finite.
std::vector<double> GradientDifferences(const Measurement& whole, const Measurement& split);
// The largest of GradientDifferences, or 0.
double GradientDifference(const Measurement& whole, const Measurement& split);

}  // namespace gradsum
