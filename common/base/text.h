#pragma once

#include <cstdint>
#include <string>

#include <absl/strings/str_cat.h>
#include <absl/strings/string_view.h>

namespace gradsum {

// "1 shard", "2 shards"
inline std::string Counted(int64_t count, absl::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

// Such as "3/10", or "3" if the total is 0, which stands for unknown.
inline std::string OutOf(int64_t done, int64_t total) {
  return total > 0 ? absl::StrCat(done, "/", total) : absl::StrCat(done);
}

}  // namespace gradsum
