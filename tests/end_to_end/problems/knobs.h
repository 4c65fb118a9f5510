#pragma once

#include <array>
#include <cstdint>
#include <utility>

namespace gradsum::test {

inline constexpr int64_t kNever = -1;

// The `args` of the test tasks. The tagger heeds only the first two.
struct Knobs {
  int64_t samples = 24;
  int64_t eval_samples = 0;

  // The elements of the parameter `table`.
  int64_t table_size = 20;
  int64_t fingerprint = 1;
  // Adds noise drawn from each fetch's seed, and reports metrics `seen_INDEX` and `noise_INDEX`.
  int64_t augment = 0;
  // Samples in [nan_begin, nan_end) have a NaN target.
  int64_t nan_begin = 0;
  int64_t nan_end = 0;
  // This sample gives a finite loss, and a NaN gradient for the parameter `gain` alone.
  int64_t nan_gradient_at = kNever;
  // Forward keeps its first sample's index in the buffer `first_index`.
  int64_t remember_first_index = 0;
  // After this many steps, the shared layer is recomputed in a reentrant backward.
  int64_t reentrant_after = kNever;
  // After this many steps, LrFactor is 0.5.
  int64_t halve_lr_after = kNever;
  // The task has Counts, which are too high by `counts_error`.
  int64_t counts = 0;
  int64_t counts_error = 0;

  // The sample that makes the task throw.
  int64_t throw_in_get = kNever;
  int64_t throw_in_step = kNever;
  int64_t throw_in_backward = kNever;
  int64_t input_error_in_get = kNever;

  // A Step with a sample at or past `gate_from` waits up to `gate_ms` for the gate; see gate.h.
  int64_t gate_from = kNever;
  int64_t gate_ms = 120'000;
  // So does one after this many steps.
  int64_t gate_after = kNever;

  // Each sample takes this much memory in forward, and as much again late in backward.
  int64_t ballast_mib = 0;
  int64_t backward_ballast_mib = 0;
  // And this much time.
  int64_t sample_ms = 0;
};

inline constexpr auto kKnobNames = std::to_array<std::pair<const char*, int64_t Knobs::*>>({
    {"samples", &Knobs::samples},
    {"eval_samples", &Knobs::eval_samples},
    {"table_size", &Knobs::table_size},
    {"fingerprint", &Knobs::fingerprint},
    {"augment", &Knobs::augment},
    {"nan_begin", &Knobs::nan_begin},
    {"nan_end", &Knobs::nan_end},
    {"nan_gradient_at", &Knobs::nan_gradient_at},
    {"remember_first_index", &Knobs::remember_first_index},
    {"reentrant_after", &Knobs::reentrant_after},
    {"halve_lr_after", &Knobs::halve_lr_after},
    {"counts", &Knobs::counts},
    {"counts_error", &Knobs::counts_error},
    {"throw_in_get", &Knobs::throw_in_get},
    {"throw_in_step", &Knobs::throw_in_step},
    {"throw_in_backward", &Knobs::throw_in_backward},
    {"input_error_in_get", &Knobs::input_error_in_get},
    {"gate_from", &Knobs::gate_from},
    {"gate_ms", &Knobs::gate_ms},
    {"gate_after", &Knobs::gate_after},
    {"ballast_mib", &Knobs::ballast_mib},
    {"backward_ballast_mib", &Knobs::backward_ballast_mib},
    {"sample_ms", &Knobs::sample_ms},
});

// The environment variable of this prefix and a knob's name overrides it for one worker.
inline constexpr const char* kKnobVariablePrefix = "TEST_KNOB_";

// "POINT COUNT SIGNAL FILE": see Testbed::WithFault. It strikes once, and makes FILE when it does.
inline constexpr const char* kFaultVariable = "TEST_FAULT";
// The MiB that each device's tensors may take, with less than one more for the small ones.
inline constexpr const char* kMemoryVariable = "TEST_MEMORY_MIB";

}  // namespace gradsum::test
