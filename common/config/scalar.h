#pragma once

#include <optional>
#include <string>

// How the text of a YAML scalar reads as a value. yaml-cpp's conversions take 010 for 8, and know
// neither 10_000 nor 1e3 as a whole number.

namespace gradsum {

// true, yes or on, and their opposites.
std::optional<bool> ParseBool(const std::string& text);

// The decimal form of an integer such as -7, 010, 10_000 or 0xff. It may not fit in 64 bits.
std::optional<std::string> IntegerDigits(const std::string& text);

// Any number. A value that is too large, or is .inf or .nan, comes back non-finite.
std::optional<double> ParseNumber(const std::string& text);

// Text that any YAML reader takes for exactly this value.
std::string FormatNumber(double value);
std::string FormatString(const std::string& text);

bool IsUtf8(const std::string& bytes);

}  // namespace gradsum
