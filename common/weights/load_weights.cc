#include <map>
#include <set>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <c10/core/GradMode.h>

#include "common/base/input_error.h"
#include "common/base/text.h"
#include "common/weights/compiled_names.h"
#include "common/weights/name_list.h"
#include "common/weights/state_dict.h"

namespace gradsum {
namespace {

// Positions in the model, with their positions in the file.
using Matches = std::map<size_t, size_t>;

// Positions by name, without torch.compile's wrappers and up to that many "module." prefixes.
std::map<std::string, size_t> Unwrapped(const StateDict& tensors, int prefixes) {
  constexpr std::string_view kPrefix = "module.";
  std::map<std::string, size_t> positions;
  for (size_t i = 0; i < tensors.size(); ++i) {
    std::string name = WithoutCompiledPrefix(tensors[i].first);
    for (int n = 0; n < prefixes && name.starts_with(kPrefix); ++n) name.erase(0, kPrefix.size());
    positions.emplace(name, i);
  }
  return positions;
}

// A model may have a child that is really called "module", so prefixes go only if that helps.
Matches MatchNames(const StateDict& model, const StateDict& file) {
  Matches best;
  for (const int extra_in_file : {0, 1, -1, 2, -2}) {
    const auto in_file = Unwrapped(file, extra_in_file);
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

std::vector<std::string> Names(const StateDict& tensors) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors) names.push_back(name);
  return names;
}

std::vector<std::string> Missing(const StateDict& model, const Matches& matches) {
  std::set<const c10::TensorImpl*> loaded;
  for (const auto& [ours, theirs] : matches) {
    loaded.insert(model[ours].second.unsafeGetTensorImpl());
  }
  std::vector<std::string> names;
  for (const auto& [name, tensor] : model) {
    // Old checkpoints lack BatchNorm's counter, and PyTorch accepts them.
    if (name.ends_with("num_batches_tracked")) continue;
    if (!loaded.contains(tensor.unsafeGetTensorImpl())) names.push_back(name);
  }
  return names;
}

std::vector<std::string> Unexpected(const StateDict& file, const Matches& matches) {
  std::set<size_t> used;
  for (const auto& [ours, theirs] : matches) used.insert(theirs);
  std::vector<std::string> names;
  for (size_t i = 0; i < file.size(); ++i) {
    if (!used.contains(i)) names.push_back(file[i].first);
  }
  return names;
}

std::vector<std::string> OtherShapes(const StateDict& model, const StateDict& file,
                                     const Matches& matches) {
  std::vector<std::string> differences;
  for (const auto& [ours, theirs] : matches) {
    const at::IntArrayRef wanted = model[ours].second.sizes();
    const at::IntArrayRef found = file[theirs].second.sizes();
    if (wanted == found) continue;
    differences.push_back(absl::StrCat(model[ours].first, " is [", absl::StrJoin(found, ", "),
                                       "] in the file and [", absl::StrJoin(wanted, ", "),
                                       "] in the model"));
  }
  return differences;
}

std::string DescribeUnmatched(const StateDict& model, const StateDict& file,
                              const Matches& matches) {
  std::vector<std::string> clauses;
  const auto add = [&](const char* noun, const std::vector<std::string>& names) {
    if (names.empty()) return;
    clauses.push_back(absl::StrCat(Counted(std::ssize(names), noun), " (", ListNames(names), ")"));
  };
  add("missing key", Missing(model, matches));
  add("unexpected key", Unexpected(file, matches));
  return absl::StrJoin(clauses, " and ");
}

}  // namespace

std::string LoadWeights(const std::filesystem::path& path, StateDict& model, bool strict) {
  const StateDict file = ReadStateDict(path);
  const Matches matches = MatchNames(model, file);
  if (matches.empty()) {
    throw InputError(absl::StrCat("no key in ", path.string(), " matches the model. The file has ",
                                  file.empty() ? "none" : ListNames(Names(file), 3),
                                  "; the model has ", ListNames(Names(model), 3)));
  }
  if (const auto differences = OtherShapes(model, file, matches); !differences.empty()) {
    throw InputError(
        absl::StrCat(path.string(), " doesn't fit the model: ", ListNames(differences, 3),
                     strict ? "" : ". To train a layer afresh, remove its keys from the file"));
  }
  std::string unmatched = DescribeUnmatched(model, file, matches);
  if (!unmatched.empty()) unmatched = absl::StrCat(path.string(), " has ", unmatched);
  if (strict && !unmatched.empty()) throw InputError(unmatched);

  const c10::NoGradGuard no_grad;
  for (const auto& [ours, theirs] : matches) {
    at::Tensor& target = model[ours].second;
    target = target.is_meta() ? file[theirs].second : target.copy_(file[theirs].second);
  }
  return unmatched;
}

}  // namespace gradsum
