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

std::string Verdict(const Difference& difference) {
  if (difference.random) return "         -  random, not judged";
  if (difference.largest < 0) return "         -  not finite, not judged";
  return absl::StrFormat("%10.1e  %s", difference.largest,
                         difference.beyond_rounding ? "DIFFERS" : "ok");
}

std::vector<Difference> Worst(std::vector<Difference> gradients) {
  if (gradients.size() <= kMostGradients) return gradients;
  std::ranges::stable_sort(gradients, std::greater(), [](const Difference& gradient) {
    return std::tuple(gradient.beyond_rounding, gradient.largest < 0, gradient.largest);
  });
  gradients.resize(kMostGradients);
  return gradients;
}

std::string Section(const char* title, const std::vector<Difference>& rows, int width) {
  std::string text = absl::StrFormat("\n  %-*s  difference\n", width, title);
  for (const Difference& row : rows) {
    absl::StrAppendFormat(&text, "  %-*s  %s\n", width, Printable(row.name), Verdict(row));
  }
  return text;
}

}  // namespace

std::string FormatTable(const Comparison& comparison) {
  const std::vector<Difference> gradients = Worst(comparison.gradients);
  int width = std::ssize("gradient");
  for (const auto* rows : {&comparison.losses, &gradients}) {
    for (const Difference& row : *rows) width = std::max(width, static_cast<int>(row.name.size()));
  }
  std::string text = Section("loss", comparison.losses, width);
  // With no loss left to take them from, they would all be zero.
  if (std::ranges::all_of(comparison.losses, &Difference::random)) return text;
  text += Section("gradient", gradients, width);
  if (const int64_t more = std::ssize(comparison.gradients) - std::ssize(gradients); more > 0) {
    absl::StrAppend(&text, "  and ", Counted(more, "other parameter"), ", none worse\n");
  }
  return text;
}

}  // namespace gradsum
