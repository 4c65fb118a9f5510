#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

namespace gradsum {

// The values that a real-valued setting may take.
enum class Range : uint8_t { kAny, kNonNegative, kZeroToOne, kZeroToBelowOne };

// One value of a job file or override, which remembers where it was written. Like the YAML parser
// beneath it, it reports mistakes by throwing; LoadJob turns each InputError into a status.
struct Setting {
  enum class Kind : uint8_t { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  std::string text;
  // Quoted, or tagged !!str: text even if it looks like a number.
  bool quoted = false;
  // The key in the enclosing map, or the index in the enclosing list.
  std::string key;
  // The keys from the top down: "optimizer.groups.0.lr". Set by NameChildren.
  std::string name;
  // "job.yaml:7", or the override. For a value in a map, the line is that of its key.
  std::string origin;
  std::vector<Setting> children;

  void NameChildren();

  // The child with this key, even if it is null.
  Setting* Child(const std::string& child_key);

  // A null child counts as missing, and so takes its default.
  const Setting* Find(const std::string& child_key) const;
  const Setting& Require(const std::string& child_key, const std::string& example) const;
  // An empty map stands in for a missing child.
  Setting Section(const std::string& child_key) const;
  bool BoolOr(const std::string& child_key, bool fallback) const;
  double RealOr(const std::string& child_key, Range range, double fallback) const;

  // Refuses anything but a map with only these keys.
  void Allow(const std::vector<std::string>& keys) const;

  bool Bool() const;
  uint64_t Whole(uint64_t min, uint64_t max = std::numeric_limits<int64_t>::max()) const;
  double Real(Range range) const;
  const std::string& Text() const;
  // The position of this value among `choices`.
  size_t Choice(const std::vector<std::string>& choices) const;

  // Throws "ORIGIN: NAME PROBLEM".
  [[noreturn]] void Refuse(const std::string& problem) const;
  // Throws "ORIGIN: NAME must be EXPECTED, not VALUE".
  [[noreturn]] void MustBe(const std::string& expected) const;
};

// Throws the InputError "ORIGIN: PROBLEM".
[[noreturn]] void RefuseAt(const std::string& origin, const std::string& problem);

// `text` in quotes and cut short, for an error.
std::string Excerpt(const std::string& text);

}  // namespace gradsum
