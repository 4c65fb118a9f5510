#include "common/step/shares.h"

#include <algorithm>

namespace gradsum {
namespace {

int64_t Boundary(int64_t size, int64_t parts, int64_t part) {
  return part * (size / parts) + std::min(part, size % parts);
}

}  // namespace

v1::Range InGroups(v1::Range range, int64_t group_size) {
  if (group_size > 0) range.set_groups((SizeOf(range) + group_size - 1) / group_size);
  return range;
}

v1::Range Slice(const v1::Range& range, int64_t begin, int64_t end) {
  v1::Range share = range;
  if (range.groups() > 0) {
    share.set_groups(end - begin);
    begin = Boundary(SizeOf(range), range.groups(), begin);
    end = Boundary(SizeOf(range), range.groups(), end);
  }
  share.set_begin(range.begin() + begin);
  share.set_end(range.begin() + end);
  return share;
}

v1::Range ShareOf(const v1::Range& range, int64_t parts, int64_t part) {
  return Slice(range, Boundary(UnitsOf(range), parts, part),
               Boundary(UnitsOf(range), parts, part + 1));
}

}  // namespace gradsum
