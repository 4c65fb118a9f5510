#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace gradsum {

enum class WeightsFormat : uint8_t { kSafetensors, kTorchZip };

inline constexpr size_t kBytesToTellFormat = 64;

// Tells the format from a file's first bytes. For any other kind of file it throws an InputError
// that says what the file seems to be.
WeightsFormat TellFormat(std::string_view start);

}  // namespace gradsum
