#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace gradsum {

// Runs `step`, and returns the shape of one sample in the input of its first convolution, linear
// layer or embedding. Empty if it has none.
std::vector<int64_t> WatchInputShape(const std::function<void()>& step);

}  // namespace gradsum
