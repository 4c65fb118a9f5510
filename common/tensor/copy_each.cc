#include "common/tensor/copy_each.h"

#include <ATen/Parallel.h>
#include <ATen/ops/_foreach_copy.h>

#include "common/base/streaming_copy.h"
#include "common/tensor/wrap.h"

namespace gradsum {
namespace {

// A smaller tensor may still be in the cache when it is next read.
constexpr int64_t kLargeBytes = 1 << 20;

bool IsLargeAndPlain(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.nbytes() >= kLargeBytes && tensor.is_contiguous() &&
         tensor.scalar_type() == at::kFloat && !tensor.is_neg() && !tensor._is_zerotensor() &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

}  // namespace

void CopyEach(const std::vector<at::Tensor>& targets, const std::vector<at::Tensor>& sources) {
  std::vector<at::Tensor> other_targets;
  std::vector<at::Tensor> other_sources;
  // With more threads, LibTorch's copy uses them all.
  const bool has_one_thread = at::get_num_threads() == 1;
  for (size_t i = 0; i < targets.size(); ++i) {
    if (has_one_thread && IsLargeAndPlain(targets[i]) && IsLargeAndPlain(sources[i]) &&
        targets[i].sizes() == sources[i].sizes()) {
      StreamingCopy(Bytes(MemoryOf(sources[i])), MemoryOf(targets[i]).data());
      targets[i].unsafeGetTensorImpl()->bump_version();
    } else {
      other_targets.push_back(targets[i]);
      other_sources.push_back(sources[i]);
    }
  }
  if (!other_targets.empty()) at::_foreach_copy_(other_targets, other_sources);
}

}  // namespace gradsum
