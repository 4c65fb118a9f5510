#include "tests/end_to_end/tasks/faults.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <sstream>
#include <string>

#include <c10/core/CPUAllocator.h>

#include "common/base/fault_point.h"
#include "tests/end_to_end/problems/knobs.h"

namespace gradsum::test {
namespace {

struct Fault {
  std::string point;
  int count = 0;
  int signal = 0;
  std::string file;
  std::atomic<int> visits = 0;
};

// Never destroyed: threads pass fault points and free tensors until the very end.
Fault& PlantedFault() {
  static auto* fault = new Fault;
  return *fault;
}

void Strike(const char* point) {
  Fault& fault = PlantedFault();
  if (point != fault.point || ++fault.visits != fault.count) return;
  // The file also keeps it from striking again when a worker starts afresh.
  if (open(fault.file.c_str(), O_CREAT | O_EXCL | O_CLOEXEC, 0600) >= 0) raise(fault.signal);
}

// Fails as a GPU's allocator does, once the tensors that are alive would pass a budget.
class BudgetAllocator final : public c10::Allocator {
 public:
  explicit BudgetAllocator(int64_t bytes) : free_(bytes) {}

  c10::DataPtr allocate(size_t size) override {
    const auto bytes = static_cast<int64_t>(size);
    TORCH_CHECK_WITH(OutOfMemoryError, bytes <= free_, "out of memory: tried to allocate ", bytes);
    free_ -= bytes;
    auto* block = new Block{c10::GetDefaultCPUAllocator()->allocate(size), bytes, this};
    return {block->memory.get(), block, Free, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  struct Block {
    c10::DataPtr memory;
    int64_t bytes;
    BudgetAllocator* owner;
  };

  static void Free(void* context) {
    const auto* block = static_cast<Block*>(context);
    block->owner->free_ += block->bytes;
    delete block;
  }

  std::atomic<int64_t> free_;
};

}  // namespace

void PlantFault() {
  const char* text = std::getenv(kFaultVariable);
  if (text == nullptr) return;
  Fault& fault = PlantedFault();
  std::istringstream words(text);
  std::getline(words >> fault.point >> fault.count >> fault.signal >> std::ws, fault.file);
  fault_hook = Strike;
}

void LimitMemory() {
  const char* mib = std::getenv(kMemoryVariable);
  if (mib == nullptr) return;
  c10::SetCPUAllocator(new BudgetAllocator(((std::stoll(mib) + 1) << 20) - 1), /*priority=*/1);
}

at::Tensor Ballast(const at::Tensor& samples, int64_t mib) {
  return samples.new_empty({samples.size(0), mib << 20}, at::kByte);
}

}  // namespace gradsum::test
