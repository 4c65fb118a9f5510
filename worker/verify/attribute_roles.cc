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

// A cache's length or key describes that device's cache.
void KeepKeysWithCaches(std::map<std::string, AttributeRole>& roles) {
  std::set<std::string> owners;
  for (const auto& [name, role] : roles) {
    if (role.kind == Kind::kLocal) owners.insert(OwnerOf(name));
  }
  for (auto& [name, role] : roles) {
    if (role.kind == Kind::kScratch && owners.contains(OwnerOf(name))) role.kind = Kind::kLocal;
  }
}

}  // namespace

std::map<std::string, AttributeRole> FindAttributeRoles(Probe& probe, const SampleRequest& samples,
                                                        const Parts& others, uint64_t seed) {
  const auto call = [&](const SampleRequest& on, const std::optional<Carry>& carry = std::nullopt) {
    Outcome outcome = {
        probe.Terms({on}, {.call = {.seed = seed, .carry = carry, .leaves_attributes = true}})};
    for (const Measurement::Call& one : outcome.measured.calls) {
      for (const AttributeChange& change : one.attributes) outcome.changes[change.name] = change;
    }
    return outcome;
  };
  const Outcome first = call(samples);
  if (first.changes.empty()) return {};
  Carry all = {.tensors = true};
  for (const auto& [name, change] : first.changes) all.attributes.insert(name);
  const Outcome next_step = call(samples, all);
  Outcome other;
  for (const SampleRequest& candidate : others) {
    if (other = call(candidate); other.measured.status.ok()) break;
  }
  if (other.measured.calls.empty()) other = call(samples);

  // Counters of calls are set aside, since whatever follows from them changes with them.
  std::map<std::string, AttributeRole> roles;
  Carry rest;
  for (const auto& [name, change] : first.changes) {
    const bool depends_on_samples = other[name].value != change.value;
    roles[name] = {.depends_on_samples = depends_on_samples};
    const bool counts = !depends_on_samples && next_step[name].value != change.value;
    if (!counts || !change.is_plain) rest.attributes.insert(name);
  }
  const Outcome after_other = call(samples, rest);
  const Outcome afresh = call(samples);
  const Outcome repeated = call(samples, rest);

  Carry harmless;
  for (const std::string& name : rest.attributes) {
    // A time differs even between two first calls.
    const bool repeatable = afresh[name].value == first[name].value;
    if (!repeatable || repeated[name].value == first[name].value) harmless.attributes.insert(name);
  }
  const bool repeatable = SameLosses(first, afresh, probe.tolerance());
  const bool feeds_back = repeatable && !(SameLosses(first, after_other, probe.tolerance()) &&
                                          SameLosses(first, repeated, probe.tolerance()));
  for (auto& [name, role] : roles) role.feeds_back = feeds_back;
  // What builds up is the likelier to be read.
  const bool is_read = feeds_back && harmless.attributes.size() == rest.attributes.size();
  const bool any_depends = std::ranges::any_of(
      harmless.attributes, [&](const std::string& name) { return roles[name].depends_on_samples; });
  for (const std::string& name : harmless.attributes) {
    AttributeRole& role = roles[name];
    const AttributeChange& change = first[name];
    if (change.obstacle == AttributeChange::Obstacle::kGenerator) continue;
    if (is_read && (role.depends_on_samples || !any_depends)) continue;
    // A tensor that is set now and then, such as a pruning mask, must reach every device.
    const bool is_local = change.was_rebuilt || role.depends_on_samples ||
                          next_step[name].identity != change.identity ||
                          change.obstacle != AttributeChange::Obstacle::kNone;
    role.kind = !change.is_plain && is_local ? Kind::kLocal : Kind::kScratch;
  }
  KeepKeysWithCaches(roles);
  return roles;
}

}  // namespace gradsum
