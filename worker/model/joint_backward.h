#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace gradsum {

// A call of BatchNorm whose backward makes an exchange, so that all devices must run it or none.
struct SharedCall {
  // `token`, if any, is an output of the call, from which backward reaches it with no gradient.
  SharedCall(std::string layer, const at::Tensor& token);

  std::string layer;
  // Undefined if the call was made without gradients.
  at::Tensor token;
  // The sequence number of the call's node, or of the reentrant checkpoint that will repeat it.
  std::optional<uint64_t> node;
};

// `loss`, which may be undefined, tied to those of `calls` that any device's loss depends on. Other
// calls must be left out: their graph may have been used up, and a custom Function before them
// would turn no gradient into zeros. `sum` adds up a list over all devices. Throws.
at::Tensor JoinBackward(at::Tensor loss, const std::vector<SharedCall>& calls,
                        const std::function<void(std::vector<double>&)>& sum);

}  // namespace gradsum
