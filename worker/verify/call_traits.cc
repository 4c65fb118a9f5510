#include "worker/verify/call_traits.h"

#include <algorithm>
#include <cmath>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "common/protocol/tally.h"

namespace gradsum {
namespace {

// A scalar that is 0 because its mean losses had nothing to average hides nothing.
bool HasNothingToAverage(const v1::Term& term, const v1::Report& report) {
  return !term.parts().empty() &&
         std::all_of(term.parts().begin(), term.parts().end(),
                     [&](const auto& part) { return report.divisors().at(part.first) == 0; });
}

}  // namespace

CallTraits::News CallTraits::Add(Split split, const Measurement::Call& call) {
  const v1::Report& report = call.report;
  const char* prefix = split == Split::kTrain ? "train " : "eval ";
  News news = News::kNone;
  const auto note = [&](const std::string& trait, News kind) {
    if (seen_.insert(prefix + trait).second) news = std::max(news, kind);
  };
  // A divisor may follow the number of samples in all but a few batches.
  const auto note_divisor = [&](const std::string& name, double value, News kind) {
    const Divisor now = {value, value / static_cast<double>(report.samples())};
    const Divisor& first = divisors_.try_emplace(prefix + name, now).first->second;
    const bool in_proportion =
        std::abs(now.per_sample - first.per_sample) <= 1e-6 * std::abs(first.per_sample);
    if (now.value != first.value && !in_proportion) note(name + " varies", kind);
  };
  for (const auto& [name, term] : TermsOf(report)) {
    const News kind = name.is_metric ? News::kOfAMetric : News::kOfALoss;
    if (term->count() != 0) note_divisor(name.Label(), term->count(), kind);
    const double value = TermValue(*term, report);
    const char* state = value == 0 ? " is 0" : " is not 0";
    if (!term->is_sum() && term->count() == 0) state = " has no count";
    if (!std::isfinite(value) || !std::isfinite(term->total())) {
      state = " is not finite";
    } else if (value == 0 && (name.is_metric || HasNothingToAverage(*term, report))) {
      continue;
    }
    note(name.Label() + state, kind);
  }

  std::set<std::string> keys;
  for (const auto& [key, divisor] : report.divisors()) {
    keys.insert(key);
    if (divisor != 0) note_divisor(key, divisor, News::kOfALoss);
  }
  // A mean loss that some parts leave out may shift the keys of later mean losses.
  note(absl::StrJoin(keys, "\n"), News::kOfALoss);
  note(call.graphs, News::kOfALoss);
  // A scalar may be linear in a mean loss only on one side of a threshold.
  for (const v1::Term& loss : report.losses()) {
    for (const auto& [key, part] : loss.parts()) {
      if (report.divisors().at(key) == 0) continue;
      note(absl::StrCat(loss.name(), key, (part > 0) - (part < 0)), News::kOfALoss);
    }
  }
  for (size_t i = 0; i < call.other_divisors.size(); ++i) {
    note_divisor(absl::StrCat("divisor ", i), call.other_divisors[i], News::kOfALoss);
  }
  return news;
}

}  // namespace gradsum
