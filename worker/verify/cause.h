#pragma once

#include <string>

#include "worker/verify/probe.h"

// Each function finds the likely cause of a difference by further experiments with the step.

namespace gradsum {

struct Cause {
  // "Likely cause: ...\nFix: ..."
  std::string text;
  // The samples of a call are meant to meet, which a group_size allows for.
  bool suits_groups = false;
};

// For a term whose value over these parts is not that of their samples together.
Cause ExplainTerm(Probe& probe, const Parts& parts, const TermName& name);

// For gradients that differ although every loss agrees.
Cause ExplainGradient(Probe& probe, const Parts& parts);

// For a step that runs on `working` but fails on `failed_size` of those samples.
Cause ExplainFailure(Probe& probe, const SampleRequest& working, int64_t failed_size);

}  // namespace gradsum
