#pragma once

#include <cstdint>
#include <string>

#include "gradsum/v1/model.pb.h"

namespace gradsum {

// 0 for an unknown dtype.
int64_t ElementBytes(v1::Dtype dtype);

// As safetensors spells it: "F32".
std::string DtypeName(v1::Dtype dtype);

int64_t ElementCount(const v1::TensorSpec& spec);
int64_t ByteCount(const v1::TensorSpec& spec);

// "F32 [10, 256]"
std::string ShapeAndType(const v1::TensorSpec& spec);

}  // namespace gradsum
