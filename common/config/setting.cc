#include "common/config/setting.h"

#include <algorithm>
#include <cmath>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "common/base/input_error.h"
#include "common/base/log.h"
#include "common/config/scalar.h"
#include "common/config/suggest.h"

namespace gradsum {
namespace {

std::string Describe(const Setting& setting) {
  if (setting.kind == Setting::Kind::kNull) return "empty";
  if (setting.kind == Setting::Kind::kMap) return "a map";
  if (setting.kind == Setting::Kind::kList) {
    return absl::StrCat("a list of ", setting.children.size());
  }
  return Excerpt(setting.text);
}

double FiniteNumber(const Setting& setting, const std::string& expected) {
  const std::optional<double> number = ParseNumber(setting.text);
  if (!number) {
    const bool has_comma = absl::StrContains(setting.text, ',');
    setting.MustBe(has_comma ? expected + " without commas (as in 0.001 or 10000)" : expected);
  }
  if (!std::isfinite(*number)) setting.MustBe("finite");
  return *number;
}

// In much of the world 10.000 is ten thousand.
bool MayGroupThousands(const std::string& text) {
  return text.size() <= 7 && text.ends_with(".000");
}

}  // namespace

void RefuseAt(const std::string& origin, const std::string& problem) {
  throw InputError(absl::StrCat(origin, ": ", problem));
}

std::string Excerpt(const std::string& text) {
  size_t length = std::min<size_t>(text.size(), 80);
  // Cut between characters, not inside one.
  while (length < text.size() && (static_cast<uint8_t>(text[length]) & 0xc0U) == 0x80U) ++length;
  return absl::StrCat("\"", Printable(text.substr(0, length)), length < text.size() ? "..." : "",
                      "\"");
}

void Setting::NameChildren() {
  for (size_t i = 0; i < children.size(); ++i) {
    Setting& child = children[i];
    if (kind == Kind::kList) child.key = std::to_string(i);
    child.name = name.empty() ? child.key : absl::StrCat(name, ".", child.key);
    child.NameChildren();
  }
}

Setting* Setting::Child(const std::string& child_key) {
  const auto child = std::ranges::find(children, child_key, &Setting::key);
  return child != children.end() ? &*child : nullptr;
}

const Setting* Setting::Find(const std::string& child_key) const {
  const auto child = std::ranges::find(children, child_key, &Setting::key);
  return child != children.end() && child->kind != Kind::kNull ? &*child : nullptr;
}

const Setting& Setting::Require(const std::string& child_key, const std::string& example) const {
  const Setting* child = Find(child_key);
  if (child == nullptr) {
    RefuseAt(origin, absl::StrCat(name, name.empty() ? "" : ".", child_key, " is required, as in `",
                                  child_key, ": ", example, "`"));
  }
  return *child;
}

Setting Setting::Section(const std::string& child_key) const {
  const Setting* child = Find(child_key);
  return child != nullptr ? *child : Setting{.kind = Kind::kMap, .origin = origin};
}

bool Setting::BoolOr(const std::string& child_key, bool fallback) const {
  const Setting* child = Find(child_key);
  return child != nullptr ? child->Bool() : fallback;
}

double Setting::RealOr(const std::string& child_key, Range range, double fallback) const {
  const Setting* child = Find(child_key);
  return child != nullptr ? child->Real(range) : fallback;
}

void Setting::Allow(const std::vector<std::string>& keys) const {
  if (kind != Kind::kMap) MustBe("a map of `key: value` pairs");
  for (const Setting& child : children) {
    if (std::ranges::find(keys, child.key) != keys.end()) continue;
    const bool holds_value = child.key.find_first_of(":=") != std::string::npos;
    RefuseAt(
        child.origin,
        absl::StrCat("unknown key ", Excerpt(child.key), name.empty() ? "" : " in ", name, "; ",
                     holds_value ? "write `key: value`, with a space after the colon"
                                 : Suggest(child.key, keys)));
  }
}

bool Setting::Bool() const {
  const std::optional<bool> value = ParseBool(text);
  if (!value) MustBe("true or false");
  return *value;
}

uint64_t Setting::Whole(uint64_t min, uint64_t max) const {
  const double number = FiniteNumber(*this, "a whole number");
  if (number != std::trunc(number)) MustBe("a whole number");
  if (MayGroupThousands(text)) MustBe("a whole number without a point (as in 10 or 10000)");
  if (number < static_cast<double>(min)) MustBe(absl::StrCat("at least ", min));
  // A double holds only 53 bits, so plain digits are read again as an integer.
  const std::string digits = IntegerDigits(text).value_or(absl::StrFormat("%.0f", number));
  uint64_t value = 0;
  if (number != 0 && (!absl::SimpleAtoi(digits, &value) || value > max)) {
    MustBe(absl::StrCat("at most ", max));
  }
  return value;
}

double Setting::Real(Range range) const {
  const double value = FiniteNumber(*this, "a number");
  if (range != Range::kAny && value < 0) MustBe("at least 0");
  if (range == Range::kZeroToOne && value > 1) MustBe("at most 1");
  if (range == Range::kZeroToBelowOne && value >= 1) MustBe("less than 1");
  return value;
}

const std::string& Setting::Text() const {
  if (kind != Kind::kScalar) MustBe("text");
  if (text.empty()) Refuse("can't be empty");
  return text;
}

size_t Setting::Choice(const std::vector<std::string>& choices) const {
  const auto choice = std::ranges::find(choices, Text());
  if (choice == choices.end()) {
    Refuse(absl::StrCat("can't be ", Excerpt(text), "; ", Suggest(text, choices)));
  }
  return choice - choices.begin();
}

void Setting::Refuse(const std::string& problem) const {
  RefuseAt(origin, absl::StrCat(name.empty() ? "the job" : Printable(name), " ", problem));
}

void Setting::MustBe(const std::string& expected) const {
  Refuse(absl::StrCat("must be ", expected, ", not ", Describe(*this)));
}

}  // namespace gradsum
