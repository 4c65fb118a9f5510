#include "common/protocol/state_changes.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <vector>

#include "common/base/status.h"
#include "common/serialization/name_list.h"

namespace gradsum {
namespace {

// Different hardware rounds the same computation differently.
template <typename Real>
bool EqualToRounding(const std::string& a, const std::string& b) {
  constexpr double kRounding = 1e-5;
  double largest = 0;
  double furthest = 0;
  for (size_t at = 0; at + sizeof(Real) <= a.size(); at += sizeof(Real)) {
    Real one = 0;
    Real other = 0;
    std::memcpy(&one, &a[at], sizeof one);
    std::memcpy(&other, &b[at], sizeof other);
    if (std::isfinite(one)) largest = std::max<double>(largest, std::abs(one));
    if (a.compare(at, sizeof(Real), b, at, sizeof(Real)) == 0) continue;
    if (!std::isfinite(one - other)) return false;
    furthest = std::max<double>(furthest, std::abs(one - other));
  }
  return furthest <= kRounding * largest;
}

bool SameValue(const v1::StateChange& a, const v1::StateChange& b) {
  if (a.data() == b.data()) return true;
  if (a.data().size() != b.data().size()) return false;
  if (a.dtype() == v1::DTYPE_F32) return EqualToRounding<float>(a.data(), b.data());
  return a.dtype() == v1::DTYPE_F64 && EqualToRounding<double>(a.data(), b.data());
}

bool MustAgree(const v1::StateChange& change) {
  return change.weighted_change().empty() && !change.counts_batches();
}

void Merge(v1::StateChange& sum, const v1::StateChange& share) {
  if (MustAgree(share) && (share.differs() || !SameValue(sum, share))) sum.set_differs(true);
  if (!share.may_differ()) sum.set_may_differ(false);
  for (int i = 0; i < std::min(share.weighted_change_size(), sum.weighted_change_size()); ++i) {
    sum.set_weighted_change(i, sum.weighted_change(i) + share.weighted_change(i));
  }
}

}  // namespace

void AddChanges(StateChanges& sum, const StateChanges& share) {
  std::map<std::pair<int, std::string>, v1::StateChange*> unmatched;
  for (v1::StateChange& change : sum) unmatched[TargetOf(change)] = &change;
  for (const v1::StateChange& change : share) {
    if (const auto earlier = unmatched.extract(TargetOf(change))) {
      Merge(*earlier.mapped(), change);
    } else {
      (*sum.Add() = change).set_differs(MustAgree(change));
    }
  }
  for (const auto& [target, change] : unmatched) change->set_differs(MustAgree(*change));
}

absl::Status AddBatchLossChanges(StateChanges& sum, const StateChanges& before,
                                 const StateChanges& after, double weight) {
  const auto find = [](auto& changes, const v1::StateChange& like) {
    return std::ranges::find(changes, TargetOf(like), TargetOf);
  };
  for (const v1::StateChange& change : before) {
    const auto taken_back = find(after, change) == after.end() ? find(sum, change) : sum.end();
    if (taken_back != sum.end() && !taken_back->differs()) sum.erase(taken_back);
  }
  for (const v1::StateChange& change : after) {
    const auto earlier = find(before, change);
    if (earlier != before.end() && earlier->data() == change.data() &&
        std::ranges::equal(earlier->weighted_change(), change.weighted_change())) {
      continue;
    }
    const auto summed = find(sum, change);
    if (summed == sum.end()) {
      for (double& value : *(*sum.Add() = change).mutable_weighted_change()) value *= weight;
    } else if (change.weighted_change().empty()) {
      summed->set_data(change.data());
    } else {
      return BadInput("step and batch_loss both move one layer's running statistics, which with ",
                      "group_size are a mean over the groups.\nFix: give batch_loss a BatchNorm ",
                      "layer of its own, or leave out group_size");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSharesAgree(const StateChanges& sum, const v1::Schema& schema) {
  std::vector<std::string> names;
  for (const v1::StateChange& change : sum) {
    if (!change.differs() || change.may_differ()) continue;
    if (change.is_parameter()) return SharesDifferOnParameter(change.attribute());
    names.push_back(change.attribute().empty()
                        ? absl::StrCat("\"", schema.untrained(change.tensor()).names(0), "\"")
                        : absl::StrCat("the attribute \"", change.attribute(), "\""));
  }
  return names.empty() ? absl::OkStatus() : SharesDifferOn(names);
}

std::string FirstParameterIn(const StateChanges& changes) {
  const auto found = std::ranges::find_if(changes, &v1::StateChange::is_parameter);
  return found == changes.end() ? "" : found->attribute();
}

absl::Status SharesDifferOnParameter(const std::string& name) {
  return BadInput(
      "the step changes the trained parameter \"", name,
      "\" in a way that depends on the samples or on random draws, as an embedding's max_norm "
      "does, so the parts of a batch disagree on the new value.\n"
      "Fix: constrain the whole parameter in the task's after_update, as with "
      "weight.renorm_(2, 0, max_norm). Initialize it from data in model()");
}

absl::Status SharesDifferOn(const std::vector<std::string>& names) {
  return BadInput(
      "the step changes ", ListNames(names),
      " in a way that depends on the samples or on random draws, so the parts of a batch disagree "
      "on the new value.\n"
      "Fix: for a running mean or variance, use nn.BatchNorm1d, whose statistics cover the whole "
      "batch. Count steps, not samples. For a figure to log, return a gradsum.Mean or Sum among "
      "the metrics. For a codebook, a queue or a centre, return what it needs from step, as "
      "Output(gather={\"keys\": keys}), and update it in the task's batch_loss(model, gathered). "
      "For an observer, stop its updates before model() returns, or train on one device with no "
      "group_size");
}

}  // namespace gradsum
