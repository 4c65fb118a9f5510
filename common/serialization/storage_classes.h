#pragma once

#include <string_view>
#include <utility>

#include <c10/core/ScalarType.h>

namespace gradsum {

// How torch.save spells each dtype that a model may have.
inline constexpr std::pair<c10::ScalarType, std::string_view> kStorageClasses[] = {
    {c10::kFloat, "FloatStorage"},
    {c10::kDouble, "DoubleStorage"},
    {c10::kHalf, "HalfStorage"},
    {c10::kBFloat16, "BFloat16Storage"},
    {c10::kLong, "LongStorage"},
    {c10::kInt, "IntStorage"},
    {c10::kShort, "ShortStorage"},
    {c10::kChar, "CharStorage"},
    {c10::kByte, "ByteStorage"},
    {c10::kBool, "BoolStorage"},
    {c10::kComplexFloat, "ComplexFloatStorage"}};

}  // namespace gradsum
