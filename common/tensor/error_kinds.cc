#include "common/tensor/error_kinds.h"

#include <string_view>

namespace gradsum {
namespace {

using enum absl::StatusCode;

struct Kind {
  std::string_view words;
  absl::StatusCode code;
  const char* advice = "";
};

// The first entry that matches counts.
constexpr Kind kKinds[] = {
    {"are unsafe to autocast", kInvalidArgument,
     "\nOn a GPU, the job's `precision` rules out BCELoss. Drop the sigmoid and use "
     "BCEWithLogitsLoss or binary_cross_entropy_with_logits, or take `precision` out of the job"},
    {"does not have a deterministic implementation", kInvalidArgument,
     "\nWith this operation, runs on this device can't be repeated bit for bit. Replace it, or "
     "take `deterministic: true` out of the job"},
    {"Default process group has not been initialized", kInvalidArgument,
     "\ngradsum has no process group. Remove the calls of torch.distributed, and write the loss as "
     "for one device. For a divisor that was summed over the ranks, return gradsum.Mean(total, "
     "count)"},
    // Any other GPU would fail on the same samples.
    {"device-side assert triggered", kUnknown,
     "\nThat is usually an index or a label out of range. With --cpus 1 the error names it"},

    {"error: out of memory", kResourceExhausted},
    {"[CUDA]: out of memory", kResourceExhausted},
    // cuBLAS, cuDNN, cuFFT, cuSOLVER and cuSPARSE.
    {"_ALLOC_FAILED", kResourceExhausted},
    {"_ALLOCATION_FAILED", kResourceExhausted},
    // cuBLAS and cuDNN give these errors when they have no room for a handle or a workspace.
    {"CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate", kResourceExhausted},
    {"unable to find an engine to execute this computation", kResourceExhausted},
    // On a MIG slice, LibTorch's allocator hits this assertion while it words its own error.
    {"NVML_SUCCESS == r INTERNAL ASSERT FAILED", kResourceExhausted},

    {"CUDA error", kAborted},
    {"CUDA driver error", kAborted},
    {"Triton Error [CUDA]", kAborted},
    {"cuDNN error", kAborted},
    {"cuDNN Frontend error", kAborted},
    {"cuFFT error", kAborted},
    {"cusolver error", kAborted},
    {"NCCL failed", kAborted},
};

}  // namespace

absl::Status StatusOfError(const std::string& text, absl::StatusCode otherwise) {
  const std::string_view first_line = std::string_view(text).substr(0, text.find('\n'));
  for (const Kind& kind : kKinds) {
    if (first_line.find(kind.words) != std::string_view::npos) {
      return {kind.code, text + kind.advice};
    }
  }
  return {otherwise, text};
}

}  // namespace gradsum
