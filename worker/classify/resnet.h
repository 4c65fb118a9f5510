#pragma once

#include <cstdint>
#include <memory>

namespace torch::nn {
class Module;
}

namespace gradsum {

// torchvision's model of that depth (18, 34 or 50), with its names and its initial weights for a
// given seed. It takes 3 channels. Run it with Logits.
std::shared_ptr<torch::nn::Module> MakeResNet(int depth, int64_t classes);

}  // namespace gradsum
