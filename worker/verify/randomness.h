#pragma once

#include "worker/verify/probe.h"
#include "worker/verify/rounding.h"

// A split changes the random draws, so what depends on them can't be judged. A rare draw can pass
// for none, so these try several seeds; call them once a difference has shown.

namespace gradsum {

// The losses that depend on the step's seed, whole or in these parts, or on draws in collate.
NameSet RandomLosses(Probe& probe, const Parts& parts, const Tolerance& tolerance);

// The losses that these parts change by about the same amount, whatever is drawn. Noise alone would
// move them up as often as down.
NameSet SteadilyDifferentLosses(Probe& probe, const Parts& parts, const Tolerance& tolerance);

// The parameters whose gradients depend on the step's seed, even without the terms `left_out`.
NameSet RandomGradients(Probe& probe, const Parts& parts, const NameSet& left_out,
                        const Tolerance& tolerance);

// The losses that differ at all between two measurements that rounding should affect alike.
NameSet ChangedLosses(const Measurement& a, const Measurement& b, const Tolerance& tolerance);

}  // namespace gradsum
