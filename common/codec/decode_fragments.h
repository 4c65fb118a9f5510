#pragma once

#include <ATen/core/Tensor.h>

#include "common/base/fragments.h"
#include "common/codec/format.h"

namespace gradsum {

// As Codec::Decode, on the CPU. In kFloat32 the numbers are read where they lie, and `values` may
// also be doubles, which then travel as they are.
void DecodeFragments(Format format, const Fragments& encoded, bool add, const at::Tensor& values);

}  // namespace gradsum
