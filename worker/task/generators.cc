#include "worker/task/generators.h"

#include <mutex>

#include <ATen/Context.h>

namespace gradsum {

void SeedGenerators(uint64_t seed, c10::Device device) {
  for (const c10::Device owner : {c10::Device(c10::kCPU), device}) {
    at::Generator generator = at::globalContext().defaultGenerator(owner);
    const std::lock_guard lock(generator.mutex());
    generator.set_current_seed(seed);
    if (owner == device) break;
  }
}

}  // namespace gradsum
