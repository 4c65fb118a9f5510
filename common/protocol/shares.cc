#include "common/protocol/shares.h"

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

v1::Range InBatches(v1::Range range, int64_t batch_size) {
  range.set_group_size(batch_size);
  return InGroups(range, batch_size);
}

v1::Range EvaluationSet(const v1::Job& job, int64_t samples, bool whole_batches, bool gathers) {
  v1::Range set;
  set.set_end(samples);
  if (job.evaluation().batch_size() > 0) return InBatches(set, job.evaluation().batch_size());
  if (gathers || (job.group_size() == 0 && whole_batches)) return InBatches(set, job.batch_size());
  return InGroups(set, job.group_size());
}

v1::Range Slice(const v1::Range& range, int64_t begin, int64_t end) {
  v1::Range share = range;
  if (range.groups() > 0) {
    share.set_groups(end - begin);
    for (int64_t* group : {&begin, &end}) {
      *group = range.group_size() > 0 ? std::min(*group * range.group_size(), SizeOf(range))
                                      : Boundary(SizeOf(range), range.groups(), *group);
    }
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
