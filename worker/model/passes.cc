#include "worker/model/passes.h"

#include <algorithm>

#include "common/protocol/shares.h"

namespace gradsum {

std::vector<v1::Range> PassesOver(const v1::Range& share, int64_t most) {
  if (SizeOf(share) == 0) return {};
  const int64_t count = share.groups() > 0 ? share.groups() : InGroups(share, most).groups();
  std::vector<v1::Range> passes;
  for (int64_t i = 0, parts = std::max<int64_t>(count, 1); i < parts; ++i) {
    passes.push_back(ShareOf(share, parts, i));
  }
  return passes;
}

}  // namespace gradsum
