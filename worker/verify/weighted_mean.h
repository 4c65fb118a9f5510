#pragma once

#include "worker/verify/probe.h"

namespace gradsum {

// Whether a term behaves as one sum over samples divided by another. Such a ratio is unchanged by
// taking each sample twice, lies between its values on two parts, and where it lies tells its value
// with the first part taken twice.
bool IsWeightedMean(Probe& probe, const SampleRequest& batch, const TermName& name);

// For such a loss: whether its divisor depends on the weights too, as a Dice loss's does.
bool DivisorHasGradient(Probe& probe, const SampleRequest& batch, const TermName& name);

}  // namespace gradsum
