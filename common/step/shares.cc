#include "common/step/shares.h"

#include <algorithm>

namespace gradsum {

v1::Range ShareOf(const v1::Range& range, int parts, int first, int count) {
  const auto boundary = [&](int64_t part) {
    return range.begin() + part * (SizeOf(range) / parts) + std::min(part, SizeOf(range) % parts);
  };
  v1::Range share = range;
  share.set_begin(boundary(first));
  share.set_end(boundary(first + count));
  return share;
}

}  // namespace gradsum
