#pragma once

#include <cstdint>
#include <vector>

namespace gradsum {

// Deals `units` to devices so that the slowest finishes soonest. Each gets at least one, as far as
// they go from the front, and at most its cap. Equal speeds give torch.tensor_split's sizes.
//
// Speeds and caps are positive, and the caps add up to at least `units`.
std::vector<int64_t> Apportion(int64_t units, const std::vector<double>& speeds,
                               const std::vector<int64_t>& caps);

}  // namespace gradsum
