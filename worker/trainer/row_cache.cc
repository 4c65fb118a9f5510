#include "worker/trainer/row_cache.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/isin.h>
#include <ATen/ops/searchsorted.h>

namespace gradsum {

at::Tensor RowCache::Read(const at::Tensor& ids, const RemoteTable::Source& source) {
  if (!ids_.defined()) {
    rows_ = source(ids);
    ids_ = ids;
    return rows_.detach();
  }
  const at::Tensor missing =
      ids.masked_select(at::isin(ids, ids_, /*assume_unique=*/true, /*invert=*/true));
  if (missing.numel() > 0) {
    const auto [sorted, order] = at::cat({ids_, missing}).sort();
    rows_ = at::cat({rows_, source(missing)}).index_select(0, order);
    ids_ = sorted;
  }
  return rows_.index_select(0, at::searchsorted(ids_, ids));
}

}  // namespace gradsum
