#include "common/tensor/dtype.h"

#include <utility>

namespace gradsum {
namespace {

constexpr std::pair<v1::Dtype, c10::ScalarType> kTypes[] = {
    {v1::DTYPE_F32, c10::kFloat},       {v1::DTYPE_F64, c10::kDouble},
    {v1::DTYPE_F16, c10::kHalf},        {v1::DTYPE_BF16, c10::kBFloat16},
    {v1::DTYPE_I64, c10::kLong},        {v1::DTYPE_I32, c10::kInt},
    {v1::DTYPE_I16, c10::kShort},       {v1::DTYPE_I8, c10::kChar},
    {v1::DTYPE_U8, c10::kByte},         {v1::DTYPE_BOOL, c10::kBool},
    {v1::DTYPE_C64, c10::kComplexFloat}};

}  // namespace

v1::Dtype ToDtype(c10::ScalarType type) {
  for (const auto& [ours, theirs] : kTypes) {
    if (theirs == type) return ours;
  }
  return v1::DTYPE_UNSPECIFIED;
}

c10::ScalarType ToScalarType(v1::Dtype dtype) {
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == dtype) return theirs;
  }
  return c10::ScalarType::Undefined;
}

}  // namespace gradsum
