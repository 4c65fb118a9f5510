#include "worker/devices/cpu_backend.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <system_error>
#include <utility>

#include <absl/strings/str_cat.h>

#include "common/tensor/guard.h"

namespace gradsum {
namespace {

class CpuBackend final : public Backend {
 public:
  c10::Device device() const override { return c10::kCPU; }

  Memory ReadMemory() const override {
    int64_t mapped = 0;
    int64_t resident = 0;
    std::ifstream("/proc/self/statm") >> mapped >> resident;
    const int64_t page = sysconf(_SC_PAGESIZE);
    return {resident * page, sysconf(_SC_PHYS_PAGES) * page};
  }

  std::string MakeRendezvous() override {
    absl::StatusOr<UniqueFd> file = NewMemoryFile();
    ThrowIfError(file.status());
    file_ = *std::move(file);
    return absl::StrCat("/proc/", getpid(), "/fd/", file_.get());
  }

  std::shared_ptr<DeviceGroup> Join(const GroupSpec& spec) override {
    if (spec.devices == 1) MakeRendezvous();
    UniqueFd file(spec.rank == 0 ? fcntl(file_.get(), F_DUPFD_CLOEXEC, 0)
                                 : open(spec.rendezvous.c_str(), O_RDWR | O_CLOEXEC));
    if (!file.valid()) {
      throw std::system_error(errno, std::generic_category(), "can't share memory between devices");
    }
    return MakePlainGroup(PortArrays({spec.size, spec.wire, spec.devices}, std::move(file)),
                          spec.rank);
  }

 private:
  UniqueFd file_;
};

}  // namespace

std::unique_ptr<Backend> MakeCpuBackend() { return std::make_unique<CpuBackend>(); }

}  // namespace gradsum
