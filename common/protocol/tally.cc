#include "common/protocol/tally.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

#include <absl/strings/str_format.h>

#include "common/base/status.h"
#include "common/protocol/agreement.h"
#include "common/protocol/state_changes.h"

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
  std::unordered_map<std::string_view, v1::Term*> by_name;
  for (v1::Term& term : sum) by_name[term.name()] = &term;
  for (const v1::Term& term : share) {
    v1::Term*& same = by_name[term.name()];
    if (same == nullptr) {
      same = &(*sum.Add() = term);
    } else if (SameSettings(*same, term)) {
      same->set_total(same->total() + term.total());
      same->set_count(same->count() + term.count());
      for (const auto& [key, part] : term.parts()) (*same->mutable_parts())[key] += part;
    } else {
      return BadInput(kind, " \"", term.name(), "\" is ", Settings(*same),
                      " in one call of step and ", Settings(term),
                      " in another; its settings can't depend on the samples");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckStackable(const v1::SampleOutline& first, const v1::SampleOutline& other) {
  // Sorted, so that a container is named before its entries.
  const std::map<std::string, std::string> fields(first.fields().begin(), first.fields().end());
  for (const auto& [field, outline] : fields) {
    const auto found = other.fields().find(field);
    if (found == other.fields().end() || found->second == outline) continue;
    return BadInput("can't collate: ", field, " is ", found->second, " in sample ", other.sample(),
                    " but ", outline, " in sample ", first.sample(),
                    "; mend the sample, add the field to the task's ragged, or define its collate");
  }
  return absl::OkStatus();
}

absl::Status CheckSameBatchLosses(const v1::Report& one, const v1::Report& other) {
  const double rounding = std::max(one.batch_loss_rounding(), other.batch_loss_rounding());
  for (const auto& [name, value] : one.batch_losses()) {
    const auto found = other.batch_losses().find(name);
    if (found == other.batch_losses().end()) continue;
    // False for a NaN, which skips the step.
    if (std::abs(found->second - value) > rounding * std::max(std::abs(value), 1e-2)) {
      return BadInput("batch_loss gives \"", name, "\" as ", value, " on one device and ",
                      found->second,
                      " on another. Likely, batch_loss reads something that step has left in the "
                      "model or the task, which holds only one device's samples.\nFix: return that "
                      "from step in Output(gather=...), and take it from `gathered`");
    }
  }
  return absl::OkStatus();
}

}  // namespace

double TermScale(const v1::Term& term, double count) {
  if (term.is_sum()) return 1;
  const double divisor = std::max(count, term.floor()) + term.eps();
  return divisor == 0 || count < term.min_count() ? 0 : 1 / divisor;
}

double TermValue(const v1::Term& term, const v1::Report& report) {
  if (term.is_sum()) return term.total();
  if (TermScale(term, term.count()) == 0) return 0;
  // A division, so that 7 of 10 is logged as 0.7 exactly.
  double value = term.total() / (std::max(term.count(), term.floor()) + term.eps());
  // Summed in sorted order, so that the same reports give the same bits.
  for (const auto& [key, part] :
       std::map<std::string, double>(term.parts().begin(), term.parts().end())) {
    const auto divisor = report.divisors().find(key);
    if (divisor != report.divisors().end() && divisor->second != 0) value += part / divisor->second;
  }
  return value;
}

double TotalLoss(const v1::Report& report) {
  double loss = 0;
  for (const v1::Term& term : report.losses()) loss += term.weight() * TermValue(term, report);
  return loss;
}

absl::Status AddStreamNotes(v1::StreamNotes& sum, const v1::StreamNotes& share) {
  for (const auto& [shard, digest] : share.digests()) {
    const auto seen = sum.digests().find(shard);
    if (seen == sum.digests().end() || DigestsMatch(seen->second, digest)) continue;
    return BadInput(
        "the training stream gives other samples on one device than on another.\nFix: give every "
        "worker the same files, sort what os.listdir or glob gives, and draw from a generator with "
        "a fixed seed, or from the global ones of torch, NumPy or random");
  }
  // A flag that is set in either stays set.
  sum.MergeFrom(share);
  return absl::OkStatus();
}

absl::Status AddReport(v1::Report& sum, const v1::Report& share) {
  if (sum.samples() == 0) {
    sum = share;
    return absl::OkStatus();
  }
  if (share.samples() == 0) return absl::OkStatus();
  // A shard uses the first push's lr_factor. Two hosts' math libraries may differ in the last bit.
  if (std::abs(sum.lr_factor() - share.lr_factor()) > 1e-9 * sum.lr_factor()) {
    return BadInput("the task's lr_factor makes the factor on the learning rate ", sum.lr_factor(),
                    " on one device and ", share.lr_factor(),
                    " on another. Compute it from its argument alone");
  }
  GRADSUM_RETURN_IF_ERROR(CheckSameBatchLosses(sum, share));
  sum.set_samples(sum.samples() + share.samples());
  AddChanges(*sum.mutable_changes(), share.changes());
  sum.mutable_collected()->MergeFrom(share.collected());
  for (const auto& [key, divisor] : share.divisors()) (*sum.mutable_divisors())[key] += divisor;
  sum.mutable_used()->resize(std::max(sum.used().size(), share.used().size()));
  for (size_t i = 0; i < share.used().size(); ++i) (*sum.mutable_used())[i] |= share.used()[i];
  if (share.ran_uncompiled()) sum.set_ran_uncompiled(true);
  if (share.has_stream()) {
    GRADSUM_RETURN_IF_ERROR(AddStreamNotes(*sum.mutable_stream(), share.stream()));
  }
  GRADSUM_RETURN_IF_ERROR(CheckStackable(sum.outline(), share.outline()));
  if (sum.outline().fields().empty() && share.has_outline()) {
    *sum.mutable_outline() = share.outline();
  }
  GRADSUM_RETURN_IF_ERROR(AddTerms("loss", *sum.mutable_losses(), share.losses()));
  return AddTerms("metric", *sum.mutable_metrics(), share.metrics());
}

v1::Report AsBatchValues(const v1::Report& batch, int64_t samples) {
  v1::Report values = batch;
  values.clear_divisors();
  // Samples of different batches are never stacked.
  values.clear_outline();
  for (TermList* terms : {values.mutable_losses(), values.mutable_metrics()}) {
    for (v1::Term& term : *terms) {
      if (term.is_sum()) continue;
      v1::Term mean;
      mean.set_name(term.name());
      mean.set_weight(term.weight());
      mean.set_count(static_cast<double>(samples));
      mean.set_total(TermValue(term, batch) * mean.count());
      term = std::move(mean);
    }
  }
  return values;
}

}  // namespace gradsum
