#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace gradsum {

struct GpuUsage {
  struct Holder {
    // In a container this may be the host's number for the process.
    unsigned pid = 0;
    uint64_t bytes = 0;
  };

  // Empty if the driver won't say.
  std::string name;
  uint64_t total_bytes = 0;
  uint64_t free_bytes = 0;
  // Used by processes. The driver's own memory counts as neither used nor free.
  uint64_t used_bytes = 0;
  // Largest first. A container may hide some or all of the processes.
  std::vector<Holder> holders;
};

}  // namespace gradsum
