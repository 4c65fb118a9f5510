#include "worker/devices/gpu_memory.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

#include "common/base/log.h"

namespace gradsum {
namespace {

constexpr uint64_t kMebibyte = 1 << 20;
constexpr uint64_t kGibibyte = 1 << 30;
// A CUDA context and LibTorch's kernels alone take about half of this amount.
constexpr uint64_t kLeastFreeBytes = kGibibyte;
// Less than this with no holder may be the driver's bookkeeping.
constexpr uint64_t kLeastHiddenBytes = 256 * kMebibyte;
constexpr size_t kMostNamedHolders = 3;

double TenthsOfGibibytes(uint64_t bytes) { return 10.0 * bytes / kGibibyte; }

std::string Amount(uint64_t bytes) {
  const double tenths = TenthsOfGibibytes(bytes);
  return tenths < 1 ? absl::StrCat(bytes / kMebibyte, " MiB")
                    : absl::StrCat(std::round(tenths) / 10, " GiB");
}

std::vector<std::string> DescribeHolders(const GpuUsage& usage) {
  std::vector<std::string> parts;
  uint64_t seen = 0;
  uint64_t unnamed = 0;
  for (const GpuUsage::Holder& holder : usage.holders) {
    seen += holder.bytes;
    if (parts.size() < kMostNamedHolders) {
      parts.push_back(absl::StrCat("pid ", holder.pid, " holds ", Amount(holder.bytes)));
    } else {
      unnamed += holder.bytes;
    }
  }
  if (const size_t more = usage.holders.size() - parts.size(); more > 0) {
    parts.push_back(
        absl::StrCat(more, more == 1 ? " more holds " : " more hold ", Amount(unnamed)));
  }
  if (usage.used_bytes >= seen + kLeastHiddenBytes) {
    parts.push_back(absl::StrCat("unknown processes hold ", Amount(usage.used_bytes - seen),
                                 " (a container hides those outside it)"));
  }
  return parts;
}

// "gpu 1 (RTX 3090) has 0.3 of 24 GiB free; pid 4121 holds 23.4 GiB."
std::string Describe(int gpu, const GpuUsage& usage) {
  const absl::string_view model =
      absl::StripPrefix(absl::StripPrefix(usage.name, "NVIDIA "), "GeForce ");
  double free_tenths = std::round(TenthsOfGibibytes(usage.free_bytes));
  // A GPU that is left out must not seem to have enough.
  if (usage.free_bytes < kLeastFreeBytes) {
    free_tenths = std::min(free_tenths, TenthsOfGibibytes(kLeastFreeBytes) - 1);
  }
  const std::string holders = absl::StrJoin(DescribeHolders(usage), ", ");
  return absl::StrCat("gpu ", gpu, model.empty() ? "" : absl::StrCat(" (", model, ")"), " has ",
                      free_tenths / 10, " of ", Amount(usage.total_bytes), " free",
                      holders.empty() ? "" : "; ", holders, ".");
}

}  // namespace

absl::StatusOr<UsableDevices> LeaveOutFullGpus(const Devices& devices,
                                               absl::StatusOr<GpuUsage> (*query)(int gpu)) {
  UsableDevices usable;
  std::vector<std::string> full;
  for (const int gpu : devices) {
    if (gpu != kCpu) {
      const absl::StatusOr<GpuUsage> usage = query(gpu);
      if (usage.ok() && usage->free_bytes < kLeastFreeBytes) {
        full.push_back(Describe(gpu, *usage));
        continue;
      }
      LogInfo(usage.ok() ? Describe(gpu, *usage)
                         : absl::StrCat("gpu ", gpu, " has an unknown amount of memory free: ",
                                        usage.status().message()));
    }
    usable.devices.push_back(gpu);
  }
  if (usable.devices.empty() && !full.empty()) {
    return absl::ResourceExhaustedError(
        absl::StrCat(absl::StrJoin(full, "\n"), "\nA GPU needs ", Amount(kLeastFreeBytes),
                     " free. Wait for memory, choose other GPUs with --gpus, or use --cpus."));
  }
  for (const std::string& description : full) {
    usable.warnings.push_back(absl::StrCat(description, " Continuing on ",
                                           usable.devices.size() == 1 ? "gpu " : "gpus ",
                                           absl::StrJoin(usable.devices, ", "), "."));
    LogWarning(usable.warnings.back());
  }
  return usable;
}

}  // namespace gradsum
