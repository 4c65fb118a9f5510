#pragma once

#include <c10/core/ScalarType.h>

#include "gradsum/v1/model.pb.h"

namespace gradsum {

// DTYPE_UNSPECIFIED for a type that a model file can't hold.
v1::Dtype ToDtype(c10::ScalarType type);

c10::ScalarType ToScalarType(v1::Dtype dtype);

}  // namespace gradsum
