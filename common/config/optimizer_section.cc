#include <algorithm>
#include <map>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "common/config/scalar.h"
#include "common/config/sections.h"

namespace gradsum {
namespace {

using v1::Hyperparameters;

struct Algorithm {
  std::string name;
  v1::Algorithm id;
  // torch.optim's arguments, which apart from `betas` are also the fields of Hyperparameters.
  std::vector<std::string> keys;
  // Only the defaults that are not zero.
  std::map<std::string, double> defaults;

  bool Takes(const std::string& key) const { return std::ranges::count(keys, key) > 0; }
};

const std::vector<Algorithm>& Algorithms() {
  static const auto& algorithms = *new std::vector<Algorithm>{
      {"sgd",
       v1::ALGORITHM_SGD,
       {"lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize"},
       {{"lr", 1e-3}}},
      {"adam",
       v1::ALGORITHM_ADAM,
       {"lr", "betas", "eps", "weight_decay", "amsgrad", "maximize"},
       {{"lr", 1e-3}, {"beta1", 0.9}, {"beta2", 0.999}, {"eps", 1e-8}}},
      {"adamw",
       v1::ALGORITHM_ADAMW,
       {"lr", "betas", "eps", "weight_decay", "amsgrad", "maximize"},
       {{"lr", 1e-3}, {"beta1", 0.9}, {"beta2", 0.999}, {"eps", 1e-8}, {"weight_decay", 1e-2}}},
      {"rmsprop",
       v1::ALGORITHM_RMSPROP,
       {"lr", "alpha", "eps", "weight_decay", "momentum", "centered", "maximize"},
       {{"lr", 1e-2}, {"alpha", 0.99}, {"eps", 1e-8}}},
      {"adagrad",
       v1::ALGORITHM_ADAGRAD,
       {"lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps", "maximize"},
       {{"lr", 1e-2}, {"eps", 1e-10}}},
      {"sparse_adam",
       v1::ALGORITHM_SPARSE_ADAM,
       {"lr", "betas", "eps", "maximize"},
       {{"lr", 1e-3}, {"beta1", 0.9}, {"beta2", 0.999}, {"eps", 1e-8}}}};
  return algorithms;
}

const Algorithm& Named(const Setting& name) {
  std::vector<std::string> names;
  for (const Algorithm& algorithm : Algorithms()) names.push_back(algorithm.name);
  return Algorithms()[name.Choice(names)];
}

// Null for an unknown id.
const Algorithm* WithId(v1::Algorithm id) {
  const auto found = std::ranges::find(Algorithms(), id, &Algorithm::id);
  return found == Algorithms().end() ? nullptr : &*found;
}

const google::protobuf::FieldDescriptor* Field(const std::string& key) {
  return Hyperparameters::descriptor()->FindFieldByName(key);
}

bool IsFlag(const std::string& key) {
  return Field(key)->type() == google::protobuf::FieldDescriptor::TYPE_BOOL;
}

void AllowKeys(const Setting& map, const Algorithm& algorithm, std::vector<std::string> keys) {
  for (const Setting& entry : map.children) {
    if (algorithm.Takes(entry.key)) continue;
    if (entry.key == "decoupled_weight_decay") entry.Refuse("is not needed; that is adamw");
    std::vector<std::string> owners;
    for (const Algorithm& other : Algorithms()) {
      if (other.Takes(entry.key)) owners.push_back(other.name);
    }
    if (owners.empty()) continue;
    // So that an override which changes the optimizer can clear the old one's settings.
    if (entry.kind == Setting::Kind::kNull) {
      keys.push_back(entry.key);
      continue;
    }
    entry.Refuse(absl::StrCat("is a setting of ", absl::StrJoin(owners, " and "), ", not of ",
                              algorithm.name, ", which takes ",
                              absl::StrJoin(algorithm.keys, ", ")));
  }
  keys.insert(keys.end(), algorithm.keys.begin(), algorithm.keys.end());
  map.Allow(keys);
}

Hyperparameters DefaultsOf(const Algorithm& algorithm) {
  Hyperparameters defaults;
  for (const auto& [key, value] : algorithm.defaults) {
    Hyperparameters::GetReflection()->SetDouble(&defaults, Field(key), value);
  }
  return defaults;
}

// Returns `settings`, overridden by the values in `map`.
Hyperparameters ReadSettings(const Setting& map, const Algorithm& algorithm,
                             Hyperparameters settings) {
  for (const std::string& key : algorithm.keys) {
    const Setting* value = map.Find(key);
    if (value == nullptr) continue;
    if (key == "betas") {
      if (value->kind != Setting::Kind::kList || value->children.size() != 2) {
        value->MustBe("a pair such as [0.9, 0.999]");
      }
      settings.set_beta1(value->children[0].Real(Range::kZeroToBelowOne));
      settings.set_beta2(value->children[1].Real(Range::kZeroToBelowOne));
    } else if (IsFlag(key)) {
      Hyperparameters::GetReflection()->SetBool(&settings, Field(key), value->Bool());
    } else {
      const Range range = key == "dampening" ? Range::kAny : Range::kNonNegative;
      Hyperparameters::GetReflection()->SetDouble(&settings, Field(key), value->Real(range));
    }
  }
  if (settings.nesterov() && (settings.momentum() <= 0 || settings.dampening() != 0)) {
    const Setting* nesterov = map.Find("nesterov");
    RefuseAt((nesterov != nullptr ? *nesterov : map).origin,
             map.name + ": nesterov needs a momentum above 0 and no dampening");
  }
  return settings;
}

std::string FormatSetting(const Hyperparameters& settings, const std::string& key) {
  if (key == "betas") {
    return absl::StrCat("[", FormatNumber(settings.beta1()), ", ", FormatNumber(settings.beta2()),
                        "]");
  }
  const auto* reflection = Hyperparameters::GetReflection();
  if (IsFlag(key)) return reflection->GetBool(settings, Field(key)) ? "true" : "false";
  return FormatNumber(reflection->GetDouble(settings, Field(key)));
}

}  // namespace

v1::Optimizer ReadOptimizer(const Setting& section) {
  if (section.kind != Setting::Kind::kMap) section.MustBe("a name or a map");
  std::vector<std::string> any_keys = {"name", "groups"};
  for (const Algorithm& algorithm : Algorithms()) {
    for (const std::string& key : algorithm.keys) {
      if (std::ranges::count(any_keys, key) == 0) any_keys.push_back(key);
    }
  }
  // A misspelt `name` is reported as that, not as missing.
  if (section.Find("name") == nullptr) section.Allow(any_keys);
  const Algorithm& algorithm = Named(section.Require("name", "adamw"));
  AllowKeys(section, algorithm, {"name", "groups"});

  v1::Optimizer optimizer;
  optimizer.set_algorithm(algorithm.id);
  *optimizer.mutable_defaults() = ReadSettings(section, algorithm, DefaultsOf(algorithm));

  const Setting* groups = section.Find("groups");
  if (groups == nullptr) return optimizer;
  if (groups->kind != Setting::Kind::kList) {
    groups->MustBe("a list such as [{match: \"*.bias\", weight_decay: 0}]");
  }
  for (const Setting& map : groups->children) {
    const Setting* name = map.Find("name");
    const Algorithm& own = name != nullptr ? Named(*name) : algorithm;
    AllowKeys(map, own, {"match", "name"});
    v1::ParameterGroup& group = *optimizer.add_groups();
    group.set_match(map.Require("match", "\"*.bias\"").Text());
    const bool inherits = own.id == algorithm.id;
    if (!inherits) group.set_algorithm(own.id);
    *group.mutable_settings() =
        ReadSettings(map, own, inherits ? optimizer.defaults() : DefaultsOf(own));
  }
  return optimizer;
}

std::string AlgorithmName(v1::Algorithm id) {
  const Algorithm* algorithm = WithId(id);
  return algorithm != nullptr ? algorithm->name : "an unknown optimizer";
}

std::string OptimizerToYaml(const v1::Optimizer& optimizer) {
  const Algorithm* algorithm = WithId(optimizer.algorithm());
  if (algorithm == nullptr) return "\n";
  std::string yaml = absl::StrCat("\n  name: ", algorithm->name, "\n");
  for (const std::string& key : algorithm->keys) {
    absl::StrAppend(&yaml, "  ", key, ": ", FormatSetting(optimizer.defaults(), key), "\n");
  }
  yaml += optimizer.groups().empty() ? "  groups: []\n" : "  groups:\n";
  for (const v1::ParameterGroup& group : optimizer.groups()) {
    absl::StrAppend(&yaml, "    - match: ", FormatString(group.match()), "\n");
    const Algorithm* own = WithId(group.algorithm());
    if (own != nullptr) absl::StrAppend(&yaml, "      name: ", own->name, "\n");
    for (const std::string& key : (own != nullptr ? own : algorithm)->keys) {
      absl::StrAppend(&yaml, "      ", key, ": ", FormatSetting(group.settings(), key), "\n");
    }
  }
  return yaml;
}

}  // namespace gradsum
