#pragma once

#include <string>

#include "gradsum/v1/model.pb.h"

// The tensors that a checkpoint has for one trained parameter.

namespace gradsum {

// The shards' own values, which a narrower dtype would round.
inline v1::TensorSpec WeightsOf(v1::TensorSpec parameter) {
  parameter.set_dtype(v1::DTYPE_F32);
  return parameter;
}

// One of the optimizer's arrays. A tied parameter has it once, under its first name.
inline v1::TensorSpec ArrayOf(const v1::TensorSpec& parameter, const std::string& array) {
  v1::TensorSpec spec = WeightsOf(parameter);
  spec.clear_names();
  spec.add_names(parameter.names(0) + "." + array);
  return spec;
}

inline v1::TensorSpec StepCountOf(const v1::TensorSpec& parameter) {
  v1::TensorSpec spec = ArrayOf(parameter, "step");
  spec.clear_shape();
  spec.set_dtype(v1::DTYPE_I64);
  return spec;
}

}  // namespace gradsum
