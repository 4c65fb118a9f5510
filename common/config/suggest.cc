#include "common/config/suggest.h"

#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

namespace gradsum {
namespace {

// The fewest insertions, deletions, replacements and swaps of neighbours that turn `a` into `b`.
size_t EditDistance(const std::string& a, const std::string& b) {
  std::vector<std::vector<size_t>> cost(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) cost[i][0] = i;
  for (size_t j = 0; j <= b.size(); ++j) cost[0][j] = j;
  for (size_t i = 1; i <= a.size(); ++i) {
    for (size_t j = 1; j <= b.size(); ++j) {
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1,
                             cost[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost[a.size()][b.size()];
}

}  // namespace

std::string Suggest(absl::string_view word, const std::vector<std::string>& choices) {
  if (choices.empty()) return "none is expected";
  constexpr size_t kLongestCompared = 100;
  const std::string typed = absl::AsciiStrToLower(word.substr(0, kLongestCompared));
  const std::string* nearest = nullptr;
  size_t nearest_distance = std::string::npos;
  for (const std::string& choice : choices) {
    const std::string meant = absl::AsciiStrToLower(choice);
    const size_t distance = EditDistance(typed, meant);
    const bool misspelt = distance <= std::max(typed.size(), meant.size()) / 3;
    // "warmup" for "warmup_steps", or "num_epochs" for "epochs".
    const bool part = std::min(typed.size(), meant.size()) >= 4 &&
                      (absl::StrContains(meant, typed) || absl::StrContains(typed, meant));
    if ((misspelt || part) && distance < nearest_distance) {
      nearest = &choice;
      nearest_distance = distance;
    }
  }
  if (nearest != nullptr) return absl::StrCat("did you mean \"", *nearest, "\"?");
  return absl::StrCat("expected one of: ", absl::StrJoin(choices, ", "));
}

}  // namespace gradsum
