#include "common/layout/tensor_spec.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

namespace gradsum {

int64_t ElementBytes(v1::Dtype dtype) {
  switch (dtype) {
    case v1::DTYPE_F64:
    case v1::DTYPE_I64:
    case v1::DTYPE_C64:
      return 8;
    case v1::DTYPE_F32:
    case v1::DTYPE_I32:
      return 4;
    case v1::DTYPE_F16:
    case v1::DTYPE_BF16:
    case v1::DTYPE_I16:
      return 2;
    case v1::DTYPE_I8:
    case v1::DTYPE_U8:
    case v1::DTYPE_BOOL:
      return 1;
    default:
      return 0;
  }
}

std::string DtypeName(v1::Dtype dtype) {
  return std::string(absl::StripPrefix(v1::Dtype_Name(dtype), "DTYPE_"));
}

int64_t ElementCount(const v1::TensorSpec& spec) {
  int64_t count = 1;
  for (const int64_t extent : spec.shape()) count *= extent;
  return count;
}

int64_t ByteCount(const v1::TensorSpec& spec) {
  return ElementCount(spec) * ElementBytes(spec.dtype());
}

std::string ShapeAndType(const v1::TensorSpec& spec) {
  return absl::StrCat(DtypeName(spec.dtype()), " [", absl::StrJoin(spec.shape(), ", "), "]");
}

}  // namespace gradsum
