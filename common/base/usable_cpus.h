#pragma once

#include <filesystem>
#include <optional>

namespace gradsum {

// The cores that this process can keep busy: those in its affinity mask, capped by its quota.
int UsableCpus();

// The tightest CPU quota on this process's cgroups (v1 or v2) and their parents, rounded up.
// `root` is the folder that holds proc/ and sys/.
std::optional<int> CgroupCpuQuota(const std::filesystem::path& root);

}  // namespace gradsum
