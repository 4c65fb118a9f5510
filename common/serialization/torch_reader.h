#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "common/serialization/pickled_tensors.h"
#include "common/serialization/state_dict.h"

namespace gradsum {

// Reads torch.save's zip format. Tensors that shared memory still do. Throws an InputError with the
// cause, but not the path.
StateDict ReadTorchFile(const std::filesystem::path& path, const std::string& key);

// Makes the tensors, and calls `read_storage` once for each storage key that they use.
StateDict ViewTensors(const std::vector<PickledTensor>& pickled,
                      const std::function<c10::Storage(const std::string&)>& read_storage);

}  // namespace gradsum
