#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/serialization/state_dict.h"

// Which of a file's tensors belongs to which of a model's.

namespace gradsum {

// Positions in the model, with their positions in the file.
using Matches = std::map<size_t, size_t>;

// Sees through the wrappers of DataParallel and torch.compile. If no name matches, the file may be
// for a single submodule, as a base model from the hub is for a model with a head.
Matches MatchNames(const StateDict& model, const StateDict& file);

// The prefixes of the file under which the most tensors fit the model, if that is over `matched`.
std::vector<std::string> BetterPrefixes(const StateDict& model, const StateDict& file,
                                        size_t matched);

// The model under the names that PEFT saves, which leave out the adapter's own name.
StateDict WithAdapterFileNames(StateDict model);

}  // namespace gradsum
