#pragma once

#include <ostream>
#include <string>

#include "common/serialization/state_dict.h"

namespace gradsum {

// Writes what torch.save would for a state_dict on the CPU, or for {key: state_dict} if `key` is
// not empty. A failure to write shows in the stream's state.
void WriteTorchFile(const StateDict& tensors, const std::string& key, std::ostream& out);

}  // namespace gradsum
