#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace gradsum {

// The CPU's loops behind Codec's methods of the same names, compiled for one instruction set. All
// sets give the same bits. No two arrays of a call may overlap.
struct Kernels {
  const char* instruction_set;
  void (*encode_bfloat16)(const float* values, int64_t count, std::byte* encoded);
  void (*decode_bfloat16)(const std::byte* encoded, int64_t count, bool add, float* values);
  void (*encode_gradient)(const float* gradient, const float* residual, int64_t count,
                          float* next_residual, std::byte* encoded);
  void (*encode_change)(const float* target, const float* held, int64_t count, float* next_held,
                        std::byte* encoded);
  void (*decode_int8)(const std::byte* encoded, int64_t count, bool add, float* values);
};

// The kernels that this processor can run, fastest first.
std::vector<Kernels> SupportedKernels();

}  // namespace gradsum
