#include "common/step/tally.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>

#include <absl/strings/str_format.h>

#include "common/base/status.h"
#include "common/step/limits.h"

namespace gradsum {
namespace {

using TermList = google::protobuf::RepeatedPtrField<v1::Term>;

std::string Settings(const v1::Term& term) {
  if (term.is_sum()) return absl::StrFormat("Sum(weight=%.9g)", term.weight());
  return absl::StrFormat("Mean(weight=%.9g, floor=%.9g, eps=%.9g, min_count=%.9g)", term.weight(),
                         term.floor(), term.eps(), term.min_count());
}

bool SameSettings(const v1::Term& a, const v1::Term& b) {
  return a.is_sum() == b.is_sum() && a.weight() == b.weight() && a.floor() == b.floor() &&
         a.eps() == b.eps() && a.min_count() == b.min_count();
}

absl::Status AddTerms(const char* kind, TermList& sum, const TermList& share) {
  for (const v1::Term& term : share) {
    const auto same = std::find_if(sum.begin(), sum.end(),
                                   [&](const v1::Term& t) { return t.name() == term.name(); });
    if (same == sum.end()) {
      *sum.Add() = term;
    } else if (SameSettings(*same, term)) {
      same->set_total(same->total() + term.total());
      same->set_count(same->count() + term.count());
    } else {
      return BadInput(kind, " \"", term.name(), "\" is ", Settings(*same),
                      " in one call of step and ", Settings(term),
                      " in another; its settings can't depend on the samples");
    }
  }
  return absl::OkStatus();
}

bool MustAgree(const v1::BufferChange& change) {
  return change.weighted_change().empty() && !change.counts_batches();
}

void AddBuffers(v1::Report& sum, const v1::Report& share) {
  std::set<int> divergent(sum.divergent_buffers().begin(), sum.divergent_buffers().end());
  divergent.insert(share.divergent_buffers().begin(), share.divergent_buffers().end());
  std::map<int, v1::BufferChange*> unmatched;
  for (v1::BufferChange& change : *sum.mutable_buffers()) unmatched[change.tensor()] = &change;
  for (const v1::BufferChange& change : share.buffers()) {
    const auto found = unmatched.extract(change.tensor());
    v1::BufferChange* earlier = found.empty() ? nullptr : found.mapped();
    if (MustAgree(change)) {
      if (earlier == nullptr || earlier->data() != change.data()) divergent.insert(change.tensor());
    } else if (earlier == nullptr) {
      *sum.add_buffers() = change;
    } else {
      for (int i = 0; i < std::min(change.weighted_change_size(), earlier->weighted_change_size());
           ++i) {
        earlier->set_weighted_change(i, earlier->weighted_change(i) + change.weighted_change(i));
      }
    }
  }
  for (const auto& [tensor, change] : unmatched) {
    if (MustAgree(*change)) divergent.insert(tensor);
  }
  sum.mutable_divergent_buffers()->Assign(divergent.begin(), divergent.end());
}

}  // namespace

double TermScale(const v1::Term& term, double count) {
  if (term.is_sum()) return 1;
  const double divisor = std::max(count, term.floor()) + term.eps();
  return divisor == 0 || count < term.min_count() ? 0 : 1 / divisor;
}

double TermValue(const v1::Term& term) {
  if (term.is_sum()) return term.total();
  if (TermScale(term, term.count()) == 0) return 0;
  // A division, so that 7 of 10 is logged as 0.7 exactly.
  return term.total() / (std::max(term.count(), term.floor()) + term.eps());
}

double TotalLoss(const v1::Report& report) {
  double loss = 0;
  for (const v1::Term& term : report.losses()) loss += term.weight() * TermValue(term);
  return loss;
}

absl::Status AddReport(v1::Report& sum, const v1::Report& share) {
  if (sum.samples() == 0) {
    sum = share;
    return absl::OkStatus();
  }
  if (share.samples() == 0) return absl::OkStatus();
  sum.set_samples(sum.samples() + share.samples());
  AddBuffers(sum, share);
  for (const std::string& warning : share.warnings()) {
    if (sum.warnings_size() == kMaxWarnings) break;
    if (std::ranges::count(sum.warnings(), warning) == 0) sum.add_warnings(warning);
  }
  GRADSUM_RETURN_IF_ERROR(AddTerms("loss", *sum.mutable_losses(), share.losses()));
  return AddTerms("metric", *sum.mutable_metrics(), share.metrics());
}

}  // namespace gradsum
