#include "worker/model/starting_weights.h"

#include <map>
#include <set>
#include <vector>

#include <ATen/ops/empty.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include "common/base/input_error.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/config/home.h"
#include "common/config/init_section.h"
#include "common/config/origins.h"
#include "common/serialization/model_folder.h"
#include "common/serialization/name_list.h"
#include "common/serialization/state_dict.h"
#include "common/tensor/guard.h"

namespace gradsum {
namespace {

std::filesystem::path PathOf(const v1::Job& job) { return job.folder() / ExpandHome(job.init()); }

Misfits LoadInto(Workload& workload, const std::filesystem::path& path,
                 const v1::InitOptions& options) {
  const std::vector<Workload::Entry> entries = workload.State();
  std::map<const RemoteTable*, at::Tensor> shapes;
  StateDict state;
  for (const Workload::Entry& entry : entries) {
    state.emplace_back(entry.name, entry.tensor);
    if (!entry.remote) continue;
    const at::Tensor shape =
        at::empty({entry.remote->rows(), entry.remote->start().width}, at::kMeta);
    state.back().second = shapes.emplace(entry.remote.get(), shape).first->second;
  }
  Misfits misfits = LoadWeights(path, options, state);
  for (size_t i = 0; i < entries.size(); ++i) {
    if (entries[i].remote && !state[i].second.is_meta()) entries[i].remote->Load(state[i].second);
  }
  return misfits;
}

// "FILE has 2 missing keys (a, b) and ...", or "" if there are none.
std::string Describe(const std::filesystem::path& path, const Misfits& misfits) {
  std::vector<std::string> shapes;
  shapes.reserve(misfits.other_shapes.size());
  for (const auto& [name, sentence] : misfits.other_shapes) shapes.push_back(sentence);
  std::vector<std::string> clauses;
  const auto add = [&](const char* noun, const std::vector<std::string>& names) {
    if (names.empty()) return;
    clauses.push_back(absl::StrCat(Counted(std::ssize(names), noun), " (", ListNames(names), ")"));
  };
  add("missing key", misfits.missing);
  add("wrong shape", shapes);
  add("unexpected key", misfits.unexpected);
  return clauses.empty() ? "" : path.string() + " has " + absl::StrJoin(clauses, " and ");
}

// Few globs that match all of `chosen`, and none of the model's other names.
std::set<std::string> GlobsFor(const std::set<std::string>& chosen, Workload& workload) {
  std::set<std::string> prefixes_of_others;
  for (const Workload::Entry& entry : workload.State()) {
    if (chosen.contains(entry.name) || entry.name.ends_with("num_batches_tracked")) continue;
    for (size_t dot = 0; (dot = entry.name.find('.', dot + 1)) != std::string::npos;) {
      prefixes_of_others.insert(entry.name.substr(0, dot));
    }
  }
  std::set<std::string> globs;
  for (const std::string& name : chosen) {
    size_t dot = name.find('.');
    while (dot != std::string::npos && prefixes_of_others.contains(name.substr(0, dot))) {
      dot = name.find('.', dot + 1);
    }
    const std::string literal = absl::StrReplaceAll(
        name.substr(0, dot), {{"*", "[*]"}, {"?", "[?]"}, {"[", "[[]"}, {"\\", "\\\\"}});
    globs.insert(dot == std::string::npos ? literal : literal + ".*");
  }
  return globs;
}

std::string DescribePrefixes(const std::filesystem::path& path, std::vector<std::string> prefixes) {
  for (std::string& prefix : prefixes) prefix = absl::StrCat("\"", prefix, "\"");
  return absl::StrCat(path.string(), " has the model's names under the ",
                      prefixes.size() == 1 ? "prefix " : "prefixes ", ListNames(prefixes));
}

// Ends in a line for the job file.
std::string AdvisePrefix(const v1::Job& job, const std::vector<std::string>& prefixes) {
  v1::InitOptions advised = job.init_options();
  advised.set_prefix(prefixes[0]);
  return absl::StrCat(DescribePrefixes(PathOf(job), prefixes), ". To load ",
                      prefixes.size() == 1 ? "them" : "the first",
                      ", write:\ninit: ", InitToYaml(job.init(), advised));
}

// Ends in a line for the job file.
std::string AdviseSkip(const v1::Job& job, const Misfits& misfits, Workload& workload) {
  std::set<std::string> unloaded(misfits.missing.begin(), misfits.missing.end());
  for (const auto& [name, sentence] : misfits.other_shapes) unloaded.insert(name);
  v1::InitOptions advised = job.init_options();
  for (const std::string& glob : GlobsFor(unloaded, workload)) advised.add_skip(glob);
  std::string advice = Describe(PathOf(job), misfits);
  if (!misfits.missing.empty() && !misfits.unexpected.empty() &&
      IsFromTransformers(ResolveWeights(PathOf(job)))) {
    advice += ". If transformers renames this model's tensors, call from_pretrained in the task";
  }
  return absl::StrCat(
      advice,
      ". If the tensors that were not loaded are to start as the task builds them, write:\ninit: ",
      InitToYaml(job.init(), advised));
}

std::string LoadStrictly(const v1::Job& job, Workload& workload) {
  const Misfits misfits = LoadInto(workload, PathOf(job), job.init_options());
  if (!misfits.missing.empty() && !misfits.better_prefixes.empty()) {
    throw InputError(AdvisePrefix(job, misfits.better_prefixes));
  }
  if (!misfits.unused_skips.empty()) {
    throw InputError(absl::StrCat("\"", misfits.unused_skips[0],
                                  "\" in init.skip matches no name; ", "names look like \"",
                                  workload.State()[0].name, "\""));
  }
  if (misfits.missing.empty() && misfits.other_shapes.empty()) {
    return Describe(PathOf(job), misfits);
  }
  throw InputError(AdviseSkip(job, misfits, workload));
}

}  // namespace

std::string LoadStartingWeights(const v1::Job& job, Workload& workload) {
  if (job.init().empty() || job.resumes()) return "";
  std::string warning;
  ThrowIfError(
      WithContext(Guard([&] { warning = LoadStrictly(job, workload); }), OriginOf(job, "init")));
  return warning;
}

std::string StartingWeightsChecksum(const v1::Job& job) {
  return job.init().empty() ? "" : WeightsChecksum(PathOf(job));
}

void LoadAllWeights(const std::filesystem::path& path, Workload& workload) {
  Misfits misfits = LoadInto(workload, path, {});
  if (!misfits.missing.empty() && !misfits.better_prefixes.empty()) {
    const std::string found = DescribePrefixes(path, misfits.better_prefixes);
    if (misfits.better_prefixes.size() > 1) {
      throw InputError(found + ". Save the one to evaluate in a file of its own");
    }
    LogInfo(found);
    v1::InitOptions options;
    options.set_prefix(misfits.better_prefixes[0]);
    misfits = LoadInto(workload, path, options);
  }
  const std::string problems = Describe(path, misfits);
  if (problems.empty()) return;
  const bool is_whole = misfits.missing.empty() && misfits.other_shapes.empty();
  if (!is_whole || !IsFromTransformers(ResolveWeights(path))) throw InputError(problems);
  LogWarning(problems);
}

}  // namespace gradsum
