#include "worker/devices/cpu_backend.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>
#include <system_error>

#include <ATen/ops/from_blob.h>
#include <absl/strings/str_cat.h>

#include "common/base/unique_fd.h"
#include "common/tensor/wrap.h"

namespace gradsum {
namespace {

void Require(bool succeeded) {
  if (!succeeded) {
    throw std::system_error(errno, std::generic_category(), "can't share memory between devices");
  }
}

at::Tensor MapShared(const std::string& path, int64_t rows, int64_t columns) {
  const int64_t bytes = rows * columns * int64_t{sizeof(float)};
  const UniqueFd file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  Require(file.valid() && ftruncate(file.get(), bytes) == 0);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  Require(memory != MAP_FAILED);
  return at::from_blob(
      memory, {rows, columns}, [bytes](void* mapped) { munmap(mapped, bytes); }, at::kFloat);
}

class SharedMemoryGroup final : public DeviceGroup {
 public:
  explicit SharedMemoryGroup(const GroupSpec& spec)
      : rank_(spec.rank), rows_(MapShared(spec.rendezvous, 1 + spec.devices, spec.size).unbind()) {}

  at::Tensor BeginGradient() override { return rows_[1 + rank_]; }
  void LoadWeights(const std::function<void(const at::Tensor&)>& load) override { load(rows_[0]); }

  absl::Span<const float> Sum(int /*bucket*/, Extent chunk) override {
    const at::Tensor sum = WrapFloats(Part(1, chunk));
    for (size_t row = 2; row < rows_.size(); ++row) sum.add_(WrapFloats(Part(row, chunk)));
    return Part(1, chunk);
  }
  float* staging() override { return rows_[0].mutable_data_ptr<float>(); }

 private:
  absl::Span<const float> Part(size_t row, Extent chunk) const {
    return absl::MakeConstSpan(rows_[row].const_data_ptr<float>() + chunk.begin, chunk.size);
  }

  const int rank_;
  const std::vector<at::Tensor> rows_;
};

class CpuBackend final : public Backend {
 public:
  c10::Device device() const override { return c10::kCPU; }

  // A memfd can't be left behind by a crash, and isn't limited by a container's small /dev/shm.
  std::string MakeRendezvous() override {
    memory_ = UniqueFd(memfd_create("gradsum", MFD_CLOEXEC));
    Require(memory_.valid());
    return absl::StrCat("/proc/", getpid(), "/fd/", memory_.get());
  }

  std::shared_ptr<DeviceGroup> Join(const GroupSpec& spec) override {
    if (spec.devices == 1) return MakeLoneGroup(spec.size, device());
    return std::make_shared<SharedMemoryGroup>(spec);
  }

 private:
  UniqueFd memory_;
};

}  // namespace

std::unique_ptr<Backend> MakeCpuBackend() { return std::make_unique<CpuBackend>(); }

}  // namespace gradsum
