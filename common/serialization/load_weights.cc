#include <fnmatch.h>

#include <set>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <c10/core/GradMode.h>

#include "common/base/input_error.h"
#include "common/serialization/compiled_names.h"
#include "common/serialization/model_folder.h"
#include "common/serialization/name_list.h"
#include "common/serialization/name_matching.h"
#include "common/serialization/state_dict.h"

namespace gradsum {
namespace {

std::vector<std::string> Names(const StateDict& tensors) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors) names.push_back(name);
  return names;
}

std::vector<std::string> Missing(const StateDict& model, const Matches& matches, bool is_adapter) {
  std::set<const c10::TensorImpl*> loaded;
  for (const auto& [ours, theirs] : matches) {
    loaded.insert(model[ours].second.unsafeGetTensorImpl());
  }
  std::vector<std::string> names;
  for (const auto& [name, tensor] : model) {
    // Old checkpoints lack BatchNorm's counter, and PyTorch accepts them.
    if (name.ends_with("num_batches_tracked")) continue;
    if (is_adapter && !absl::StrContains(name, ".default")) continue;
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

StateDict WithoutPrefix(StateDict file, const std::string& prefix) {
  std::erase_if(file, [&](const auto& named) { return !named.first.starts_with(prefix); });
  for (auto& [name, tensor] : file) name.erase(0, prefix.size());
  return file;
}

}  // namespace

Misfits LoadWeights(const std::filesystem::path& path, const v1::InitOptions& options,
                    StateDict& model) {
  const StateDict whole = ReadStateDict(path, options.key());
  const StateDict file = WithoutPrefix(whole, options.prefix());
  const bool is_adapter = IsPeftAdapter(ResolveWeights(path));
  const StateDict as_saved = is_adapter ? WithAdapterFileNames(model) : model;
  const Matches matches = MatchNames(as_saved, file);
  const bool has_chosen = !options.prefix().empty() && !matches.empty();
  const std::vector<std::string> prefixes =
      has_chosen ? std::vector<std::string>() : BetterPrefixes(as_saved, whole, matches.size());
  if (matches.empty() && prefixes.empty()) {
    throw InputError(absl::StrCat("no key in ", path.string(), " matches the model. The file has ",
                                  whole.empty() ? "none" : ListNames(Names(whole), 3),
                                  "; the model has ", ListNames(Names(model), 3)));
  }
  std::set<std::string> unused(options.skip().begin(), options.skip().end());
  const auto is_skipped = [&](const std::string& name) {
    bool any = false;
    for (const std::string& glob : options.skip()) {
      if (fnmatch(glob.c_str(), WithoutCompiledPrefix(name).c_str(), 0) != 0) continue;
      unused.erase(glob);
      any = true;
    }
    return any;
  };
  Misfits misfits = {.missing = Missing(model, matches, is_adapter),
                     .unexpected = Unexpected(file, matches),
                     .better_prefixes = prefixes};
  std::erase_if(misfits.missing, is_skipped);
  std::erase_if(misfits.unexpected, is_skipped);

  const c10::NoGradGuard no_grad;
  for (const auto& [ours, theirs] : matches) {
    auto& [name, target] = model[ours];
    const at::Tensor& source = file[theirs].second;
    if (is_skipped(name)) continue;
    if (target.sizes() == source.sizes()) {
      target = target.is_meta() ? source : target.copy_(source);
    } else {
      misfits.other_shapes[name] =
          absl::StrCat(name, " is [", absl::StrJoin(source.sizes(), ", "), "] in the file and [",
                       absl::StrJoin(target.sizes(), ", "), "] in the model");
    }
  }
  // An adapter under another name than "default" would otherwise miss nothing.
  if (matches.empty() && misfits.missing.empty()) misfits.missing = Names(model);
  misfits.unused_skips.assign(unused.begin(), unused.end());
  return misfits;
}

}  // namespace gradsum
