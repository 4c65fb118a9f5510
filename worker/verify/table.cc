#include "worker/verify/table.h"

#include <algorithm>
#include <tuple>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "common/base/log.h"
#include "common/base/text.h"

namespace gradsum {
namespace {

constexpr size_t kMostGradients = 10;

using Row = std::pair<std::string, Difference>;

std::string Verdict(const Difference& difference) {
  if (difference.beyond_rounding) return absl::StrFormat("%10.1e  DIFFERS", difference.largest);
  if (difference.random) return "         -  random, no steady difference";
  if (difference.largest < 0) return "         -  not finite, not judged";
  return absl::StrFormat("%10.1e  ok", difference.largest);
}

std::vector<Row> Worst(std::vector<Row> gradients) {
  if (gradients.size() <= kMostGradients) return gradients;
  std::ranges::stable_sort(gradients, std::greater(), [](const Row& row) {
    return std::tuple(row.second.beyond_rounding, row.second.largest < 0, row.second.largest);
  });
  gradients.resize(kMostGradients);
  return gradients;
}

}  // namespace

std::string FormatTable(const Comparison& comparison) {
  std::vector<std::pair<const char*, std::vector<Row>>> sections = {
      {"loss", {}}, {"metric", {}}, {"gradient", Worst(comparison.gradients)}};
  for (const auto& [name, term] : comparison.terms) {
    sections[name.is_metric ? 1 : 0].second.emplace_back(name.name, term);
  }
  if (comparison.reference) {
    sections[0].second.emplace_back("reference_loss", *comparison.reference);
  }
  int width = std::ssize("gradient");
  for (const auto& [title, rows] : sections) {
    for (const Row& row : rows) width = std::max(width, static_cast<int>(row.first.size()));
  }
  std::string text;
  for (const auto& [title, rows] : sections) {
    if (!rows.empty()) absl::StrAppendFormat(&text, "\n  %-*s  difference\n", width, title);
    for (const auto& [name, difference] : rows) {
      absl::StrAppendFormat(&text, "  %-*s  %s\n", width, Printable(name), Verdict(difference));
    }
  }
  if (const int64_t more = std::ssize(comparison.gradients) - std::ssize(sections[2].second);
      more > 0) {
    absl::StrAppend(&text, "  and ", Counted(more, "other parameter"), ", none worse\n");
  }
  return text;
}

}  // namespace gradsum
