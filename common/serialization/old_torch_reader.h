#pragma once

#include <string>
#include <string_view>

#include "common/serialization/state_dict.h"

namespace gradsum {

// Reads the format that torch.save used before PyTorch 1.6. The tensors are copies, and those that
// shared memory still do. Throws an InputError with the cause, but not the path.
StateDict ReadOldTorchFile(std::string_view bytes, const std::string& key);

}  // namespace gradsum
