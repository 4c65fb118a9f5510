#include "common/serialization/name_matching.h"

#include <algorithm>

#include <absl/strings/str_replace.h>

#include "common/serialization/compiled_names.h"

namespace gradsum {
namespace {

using Positions = std::map<std::string, size_t>;

// BERT's files still have TensorFlow's names, which transformers replaces as it loads them.
std::string Canonical(const std::string& name) {
  return absl::StrReplaceAll(WithoutCompiledPrefix(name), {{"LayerNorm.gamma", "LayerNorm.weight"},
                                                           {"LayerNorm.beta", "LayerNorm.bias"}});
}

// Positions by canonical name, without up to `prefixes` "module." prefixes.
Positions Unwrapped(const StateDict& tensors, int prefixes) {
  constexpr std::string_view kPrefix = "module.";
  Positions positions;
  for (size_t i = 0; i < tensors.size(); ++i) {
    std::string name = Canonical(tensors[i].first);
    for (int n = 0; n < prefixes && name.starts_with(kPrefix); ++n) name.erase(0, kPrefix.size());
    positions.emplace(name, i);
  }
  return positions;
}

// A model may have a child that is really called "module", so prefixes go only if that helps.
Matches MatchWholeNames(const StateDict& model, const StateDict& file) {
  Matches best;
  for (const int extra_in_file : {0, 1, -1, 2, -2}) {
    const Positions in_file = Unwrapped(file, extra_in_file);
    Matches matches;
    for (const auto& [name, position] : Unwrapped(model, -extra_in_file)) {
      if (const auto found = in_file.find(name); found != in_file.end()) {
        matches[position] = found->second;
      }
    }
    if (matches.size() > best.size()) best = std::move(matches);
  }
  return best;
}

// The prefixes of `outer` under which it has the most of `inner`'s names and shapes, if over
// `least`.
std::vector<std::string> BestPrefixes(const StateDict& outer, const StateDict& inner,
                                      size_t least) {
  const Positions positions = Unwrapped(inner, 2);
  std::map<std::string, size_t> counts;
  for (const auto& [name, tensor] : outer) {
    for (size_t start = 0; start < name.size(); ++start) {
      if (start > 0 && name[start - 1] != '.') continue;
      const std::string rest = name.substr(start);
      if (rest.starts_with("_orig_mod.")) continue;
      const auto found = positions.find(Canonical(rest));
      if (found != positions.end() && inner[found->second].second.sizes() == tensor.sizes()) {
        ++counts[name.substr(0, start)];
      }
    }
  }
  std::vector<std::string> best;
  for (size_t most = least + 1; const auto& [prefix, count] : counts) {
    if (count > most) best.clear();
    if (count >= most) best.push_back(prefix);
    most = std::max(most, count);
  }
  return best;
}

}  // namespace

Matches MatchNames(const StateDict& model, const StateDict& file) {
  if (Matches matches = MatchWholeNames(model, file); !matches.empty()) return matches;
  const std::vector<std::string> submodules = BestPrefixes(model, file, 0);
  if (submodules.size() != 1) return {};
  StateDict moved = file;
  for (const auto& [name, position] : Unwrapped(file, 2)) {
    moved[position].first = submodules[0] + name;
  }
  return MatchWholeNames(model, moved);
}

std::vector<std::string> BetterPrefixes(const StateDict& model, const StateDict& file,
                                        size_t matched) {
  return BestPrefixes(file, model, matched);
}

StateDict WithAdapterFileNames(StateDict model) {
  for (auto& [name, tensor] : model) {
    absl::StrReplaceAll({{".modules_to_save.default", ""},
                         {"lora_magnitude_vector.default.weight", "lora_magnitude_vector"},
                         {".default", ""}},
                        &name);
  }
  return model;
}

}  // namespace gradsum
