#include "common/config/scalar.h"

#include <cstdint>
#include <limits>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <nlohmann/json.hpp>

namespace gradsum {
namespace {

// Drops the underscores of 10_000. An underscore not between digits stays, and spoils the number.
std::string WithoutSeparators(const std::string& text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool separator = text[i] == '_' && i > 0 && absl::ascii_isdigit(text[i - 1]) &&
                           absl::ascii_isdigit(text[i + 1]);
    if (!separator) plain += text[i];
  }
  return plain;
}

bool HasOnly(const std::string& text, size_t start, const char* characters) {
  return start < text.size() && text.find_first_not_of(characters, start) == std::string::npos;
}

size_t SignLength(const std::string& text) {
  return text.starts_with('-') || text.starts_with('+') ? 1 : 0;
}

}  // namespace

std::optional<bool> ParseBool(const std::string& text) {
  const std::string word = absl::AsciiStrToLower(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

std::optional<std::string> IntegerDigits(const std::string& text) {
  if (uint64_t value = 0; text.starts_with("0x") && absl::SimpleHexAtoi(text, &value)) {
    return std::to_string(value);
  }
  std::string digits = WithoutSeparators(text);
  if (!HasOnly(digits, SignLength(digits), "0123456789")) return std::nullopt;
  return digits;
}

std::optional<double> ParseNumber(const std::string& text) {
  const std::string word = absl::AsciiStrToLower(text.substr(SignLength(text)));
  if (word == ".inf" || word == ".nan") return std::numeric_limits<double>::quiet_NaN();
  const std::string plain = IntegerDigits(text).value_or(WithoutSeparators(text));
  double value = 0;
  if (!HasOnly(plain, 0, "0123456789+-.eE") || !absl::SimpleAtod(plain, &value)) {
    return std::nullopt;
  }
  return value;
}

std::string FormatNumber(double value) {
  // YAML 1.1 readers, such as PyYAML, take 1e-08 for a string but 1.0e-08 for a number.
  const std::string text = nlohmann::json(value).dump();
  return absl::StrContains(text, '.') ? text : absl::StrReplaceAll(text, {{"e", ".0e"}});
}

std::string FormatString(const std::string& text) { return nlohmann::json(text).dump(); }

bool IsUtf8(const std::string& bytes) {
  try {
    FormatString(bytes);
    return true;
  } catch (const nlohmann::json::type_error&) {
    return false;
  }
}

}  // namespace gradsum
