#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

// Files of named tensors. All functions throw an InputError that names the file and the cause.

namespace gradsum {

using StateDict = std::vector<std::pair<std::string, at::Tensor>>;

// Reads safetensors, or a state_dict from torch.save, onto the CPU. It runs nothing from the file.
// The tensors are only to be read: those of safetensors are the file itself, mapped into memory.
StateDict ReadStateDict(const std::filesystem::path& path);

// Copies a file's tensors into those of `model`, by name. A "module." prefix on either side is
// ignored. Another shape, or no matching name at all, is an error, and with `strict` so is any
// missing or unexpected name. Returns a sentence on those, or "" if there are none.
//
// A tensor of `model` on the meta device is replaced by the file's instead.
std::string LoadWeights(const std::filesystem::path& path, StateDict& model, bool strict);

}  // namespace gradsum
