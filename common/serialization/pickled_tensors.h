#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/serialization/pickle.h"

namespace gradsum {

// Where a tensor's elements lie in a torch.save file. No number is negative.
struct PickledTensor {
  std::string name;
  // Such as "FloatStorage".
  std::string storage_class;
  std::string storage_key;
  int64_t offset = 0;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
};

// The tensors of the state_dict that `root` is, or that it holds as a training checkpoint does.
// With a `key`, only that entry counts, and "a.b" is the entry b of a. Throws an InputError if
// there is none, or no telling which is meant.
std::vector<PickledTensor> FindPickledTensors(const PickleValue& root, const std::string& key = "");

// Whether all of the tensor's elements lie within a storage of `storage_elements`.
bool FitsInStorage(const PickledTensor& tensor, int64_t storage_elements);

}  // namespace gradsum
