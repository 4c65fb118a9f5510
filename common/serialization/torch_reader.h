#pragma once

#include <filesystem>
#include <string>

#include "common/serialization/state_dict.h"

namespace gradsum {

// Reads torch.save's zip format. Tensors that shared memory still do. Throws an InputError with the
// cause, but not the path.
StateDict ReadTorchFile(const std::filesystem::path& path, const std::string& key);

}  // namespace gradsum
