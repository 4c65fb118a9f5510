#include "common/base/usable_cpus.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <string>
#include <vector>

#include <absl/strings/str_split.h>

namespace gradsum {
namespace {

// No limit is written as "max" or -1.
std::optional<int> QuotaIn(const std::filesystem::path& group, bool v2) {
  double quota = 0;
  double period = 0;
  if (v2) {
    std::ifstream(group / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::ceil(quota / period));
}

}  // namespace

std::optional<int> CgroupCpuQuota(const std::filesystem::path& root) {
  std::optional<int> tightest;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const bool v2 = fields[1].empty();
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    if (!v2 && std::ranges::count(controllers, "cpu") == 0) continue;

    std::filesystem::path group = root / (v2 ? "sys/fs/cgroup" : "sys/fs/cgroup/cpu");
    for (const auto& part : "." / std::filesystem::path(fields[2]).relative_path()) {
      group /= part;
      const std::optional<int> quota = QuotaIn(group, v2);
      if (quota && (!tightest || *quota < *tightest)) tightest = quota;
    }
  }
  return tightest;
}

int UsableCpus() {
  cpu_set_t mask;
  const int cores = sched_getaffinity(0, sizeof(mask), &mask) == 0 ? CPU_COUNT(&mask) : CPU_SETSIZE;
  return std::min(cores, CgroupCpuQuota("/").value_or(cores));
}

}  // namespace gradsum
