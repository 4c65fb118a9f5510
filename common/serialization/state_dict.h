#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "gradsum/v1/job.pb.h"

// Files of named tensors. All functions throw an InputError that names the file and the cause.

namespace gradsum {

using StateDict = std::vector<std::pair<std::string, at::Tensor>>;

// Reads safetensors, or a state_dict from torch.save, onto the CPU. It runs nothing from the file.
// `path` may also be a model's folder or its index of shards, but not one shard of several.
// The tensors are read-only: a safetensors file is mapped into memory, not copied.
// `key` is as in v1::InitOptions.
StateDict ReadStateDict(const std::filesystem::path& path, const std::string& key = "");

// What a file and a model don't have in common.
struct Misfits {
  std::vector<std::string> missing;
  // Maps the name of each tensor whose shapes differ to a sentence that says how.
  std::map<std::string, std::string> other_shapes;
  std::vector<std::string> unexpected;
  // Globs of `skip` that match no name on either side.
  std::vector<std::string> unused_skips;
  // The values for `prefix` that fit the most tensors, if that is more than were matched. Empty if
  // a prefix was given and matches.
  std::vector<std::string> better_prefixes;
};

// Copies a file's tensors into those of `model` that have their names and shapes; see MatchNames.
// It is an error if no name matches under any prefix. A PEFT adapter doesn't miss its base model.
//
// A tensor of `model` on the meta device is replaced by the file's instead.
Misfits LoadWeights(const std::filesystem::path& path, const v1::InitOptions& options,
                    StateDict& model);

}  // namespace gradsum
