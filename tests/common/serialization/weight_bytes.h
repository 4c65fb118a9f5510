#pragma once

#include <cstdint>
#include <string>

#include <gmock/gmock.h>

#include "common/base/input_error.h"

namespace gradsum::test {

inline std::string SafetensorsBytes(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

inline auto Refuses(const std::string& text) {
  return testing::ThrowsMessage<InputError>(testing::HasSubstr(text));
}

}  // namespace gradsum::test
