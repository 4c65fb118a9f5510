#include "worker/verify/attribute_roles.h"

#include <algorithm>
#include <set>

namespace gradsum {
namespace {

using Kind = AttributeRole::Kind;
using Carry = ModelState::Carry;

// One call, with the attributes that differ from their committed values after it.
struct Outcome {
  Measurement measured;
  std::map<std::string, AttributeChange> changes;

  const AttributeChange& operator[](const std::string& name) const {
    static const auto* unchanged = new AttributeChange;
    return changes.contains(name) ? changes.at(name) : *unchanged;
  }
};

bool SameLosses(const Outcome& a, const Outcome& b, const Tolerance& tolerance) {
  if (!b.measured.status.ok()) return false;
  return std::ranges::all_of(TermDifferences(a.measured, b.measured), [&](const auto& term) {
    return term.first.is_metric || term.second <= tolerance.loss;
  });
}

std::string OwnerOf(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

// A cache's length or key describes that device's cache, so it isn't state even if it only grows.
void KeepKeysWithCaches(const std::set<std::string>& growing,
                        std::map<std::string, AttributeRole>& roles) {
  std::set<std::string> owners;
  for (const auto& [name, role] : roles) {
    if (role.kind == Kind::kLocal) owners.insert(OwnerOf(name));
  }
  for (auto& [name, role] : roles) {
    if (role.kind != Kind::kScratch) continue;
    if (growing.contains(name)) role.kind = Kind::kState;
    if (owners.contains(OwnerOf(name))) role.kind = Kind::kLocal;
  }
}

// The calls that the roles are read from. "After" means with `carried` as that call left them.
struct Experiments {
  Outcome first;
  // After `first` with everything carried, as in the next step.
  Outcome next_step;
  Outcome other;
  Outcome after_other;
  Outcome afresh;
  Outcome repeated;
  Outcome other_after_first;
  // All changed attributes but call counters, since whatever follows from a counter changes too.
  Carry carried;
  // Some loss, in training or evaluation, depends on what is carried.
  bool feeds_back = false;
};

Experiments RunExperiments(Probe& probe, const SampleRequest& samples, const Parts& others,
                           uint64_t seed) {
  const auto call = [&](const SampleRequest& on, const std::optional<Carry>& carry = std::nullopt) {
    Outcome outcome = {
        probe.Terms({on}, {.call = {.seed = seed, .carry = carry, .leaves_attributes = true}})};
    for (const Measurement::Call& one : outcome.measured.calls) {
      for (const AttributeChange& change : one.attributes) outcome.changes[change.name] = change;
    }
    return outcome;
  };
  Experiments made = {.first = call(samples)};
  if (made.first.changes.empty()) return made;
  Carry all = {.tensors = true};
  for (const auto& [name, change] : made.first.changes) all.attributes.insert(name);
  made.next_step = call(samples, all);
  SampleRequest other_samples;
  for (size_t i = 0; i <= others.size() && made.other.measured.calls.empty(); ++i) {
    made.other = call(other_samples = i < others.size() ? others[i] : samples);
  }
  for (const auto& [name, change] : made.first.changes) {
    const bool counts =
        made.other[name].value == change.value && made.next_step[name].value != change.value;
    if (!counts || !change.is_plain) made.carried.attributes.insert(name);
  }
  made.after_other = call(samples, made.carried);
  made.afresh = call(samples);
  made.repeated = call(samples, made.carried);
  made.other_after_first = call(other_samples, made.carried);

  const auto same = [&](const Outcome& a, const Outcome& b) {
    return SameLosses(a, b, probe.tolerance());
  };
  if (!same(made.first, made.afresh)) return made;
  made.feeds_back = !same(made.first, made.after_other) || !same(made.first, made.repeated);
  const SampleRequest evaluated = SamplesAt(probe.runner(), Split::kEval, 0, 2);
  if (samples.split == Split::kTrain && SizeOf(evaluated) > 0 && !made.carried.attributes.empty()) {
    call(samples);
    const Outcome after_first = call(evaluated, made.carried);
    call(other_samples);
    made.feeds_back |=
        after_first.measured.status.ok() && !same(after_first, call(evaluated, made.carried));
  }
  return made;
}

}  // namespace

std::map<std::string, AttributeRole> FindAttributeRoles(Probe& probe, const SampleRequest& samples,
                                                        const Parts& others, uint64_t seed) {
  const Experiments made = RunExperiments(probe, samples, others, seed);
  std::map<std::string, AttributeRole> roles;
  std::set<std::string> settled;
  std::set<std::string> growing;
  for (const auto& [name, change] : made.first.changes) {
    roles[name] = {.depends_on_samples = made.other[name].value != change.value,
                   .feeds_back = made.feeds_back};
    if (!made.carried.attributes.contains(name) ||
        change.obstacle == AttributeChange::Obstacle::kGenerator) {
      continue;
    }
    // A time differs even between two first calls.
    const bool repeatable = made.afresh[name].value == change.value;
    if (!repeatable || made.repeated[name].value == change.value) settled.insert(name);
    // The value depends on earlier calls' samples, as a running maximum does.
    if (repeatable && (made.after_other[name].value != change.value ||
                       made.other_after_first[name].value != made.other[name].value)) {
      growing.insert(name);
    }
  }
  // What builds up over repeated calls is the likelier to be what is read.
  const bool is_read = made.feeds_back && settled.size() == made.carried.attributes.size();
  const bool any_depends = std::ranges::any_of(
      settled, [&](const std::string& name) { return roles[name].depends_on_samples; });
  for (const std::string& name : settled) {
    AttributeRole& role = roles[name];
    const AttributeChange& change = made.first[name];
    if (is_read && (role.depends_on_samples || !any_depends)) continue;
    if (!change.is_plain && !change.was_rebuilt && growing.contains(name)) continue;
    // A tensor that is set now and then, such as a pruning mask, must reach every device.
    const bool is_local = change.was_rebuilt || role.depends_on_samples ||
                          made.next_step[name].identity != change.identity ||
                          change.obstacle != AttributeChange::Obstacle::kNone;
    role.kind = !change.is_plain && is_local ? Kind::kLocal : Kind::kScratch;
  }
  KeepKeysWithCaches(growing, roles);
  return roles;
}

}  // namespace gradsum
