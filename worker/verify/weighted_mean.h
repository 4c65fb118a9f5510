#pragma once

#include "worker/verify/probe.h"

namespace gradsum {

// Whether a term behaves as one sum over samples divided by another. Such a ratio is unchanged by
// taking each sample twice, lies between its values on two parts, and where it lies tells its value
// with the first part taken twice.
bool IsWeightedMean(Probe& probe, const SampleRequest& batch, const TermName& name);

// Whether a weighted mean's divisor depends on the model's weights too, as a Dice loss's does.
bool DivisorHasGradient(Probe& probe, const SampleRequest& batch, const TermName& name);

}  // namespace gradsum
