#include "worker/devices/cpu_backend.h"

#include <unistd.h>

#include <fstream>
#include <utility>

#include "common/tensor/guard.h"

namespace gradsum {
namespace {

class CpuBackend final : public Backend {
 public:
  c10::Device device() const override { return c10::kCPU; }

  DeviceMemory ReadMemory() const override {
    int64_t mapped = 0;
    int64_t resident = 0;
    std::ifstream("/proc/self/statm") >> mapped >> resident;
    const int64_t page = sysconf(_SC_PAGESIZE);
    return {resident * page, sysconf(_SC_PHYS_PAGES) * page};
  }

  std::string MakeRendezvous() override {
    file_ = ValueOrThrow(NewMemoryFile());
    return PathOfMemoryFile(file_);
  }

  std::shared_ptr<DeviceGroup> Join(const GroupSpec& spec) override {
    UniqueFd file =
        ValueOrThrow(spec.devices == 1 ? NewMemoryFile() : OpenMemoryFile(spec.rendezvous));
    return MakePlainGroup(StagingArrays({spec.size, spec.wire, spec.devices}, std::move(file)),
                          spec.rank);
  }

 private:
  UniqueFd file_;
};

}  // namespace

std::unique_ptr<Backend> MakeCpuBackend() { return std::make_unique<CpuBackend>(); }

}  // namespace gradsum
