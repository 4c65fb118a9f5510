#pragma once

#include <string>

#include "common/layout/tensor_spec.h"

// The tensors that a checkpoint has for each trained parameter, and the room that tensors take.

namespace gradsum {

// The shards' own values, which a narrower dtype would round.
inline v1::TensorSpec WeightsOf(v1::TensorSpec parameter) {
  if (ElementBytes(parameter.dtype()) < 4) parameter.set_dtype(v1::DTYPE_F32);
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

// A file has a tensor once under each of its names.
template <typename Specs>
int64_t StoredBytes(const Specs& specs) {
  int64_t bytes = 0;
  for (const v1::TensorSpec& spec : specs) bytes += ByteCount(spec) * spec.names_size();
  return bytes;
}

}  // namespace gradsum
