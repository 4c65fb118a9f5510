#include "tests/gpu/simulator/memory.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include <c10/core/CPUAllocator.h>

namespace gradsum::simulator {
namespace {

// No processor's address space reaches this bit.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 62;
// Beyond this, memory that a test only takes up costs the host nothing.
constexpr size_t kMostFilledBytes = 16 << 20;
constexpr int64_t kDefaultMebibytes = 8192;

uintptr_t Number(const void* address) { return reinterpret_cast<uintptr_t>(address); }
// NOLINTNEXTLINE(performance-no-int-to-ptr)
void* Address(uintptr_t number) { return reinterpret_cast<void*>(number); }

struct Use {
  uintptr_t begin;
  uintptr_t end;
  Access access;
  Work work;
  std::string_view operation;
};

struct Block {
  c10::Storage host;
  // The one that it was allocated on. An allocator would give it to that stream's next request.
  c10::Stream stream;
  std::vector<c10::Stream> recorded;
  // Those that the host has not waited for.
  std::vector<Use> uses;
};

struct Heap {
  // Each by its first address.
  std::map<uintptr_t, Block> blocks;
  std::map<uintptr_t, uintptr_t> pinned_ends;
  std::map<c10::DeviceIndex, int64_t> allocated;
  std::map<c10::DeviceIndex, int64_t> peak;
  std::optional<c10::Device> only_device;
  // A deleter can't throw, so the next operation does.
  std::string fault;
};

// Never destroyed: threads free tensors until the very end.
Heap& State() {
  static auto* heap = new Heap;
  return *heap;
}

Block& BlockAt(uintptr_t address) {
  const auto next = State().blocks.upper_bound(address);
  if (next != State().blocks.begin()) {
    auto& [begin, block] = *std::prev(next);
    if (address < begin + block.host.nbytes()) return block;
  }
  TORCH_CHECK(false, "simulated GPU: a tensor's memory is not on the device, or has been freed");
}

void Free(void* address) {
  const auto lock = Lock();
  const Block block = std::move(State().blocks.extract(Number(address)).mapped());
  State().allocated[block.stream.device_index()] -= static_cast<int64_t>(block.host.nbytes());
  for (const Use& use : block.uses) {
    if (Precedes(use.work, block.stream)) continue;
    if (std::ranges::count(block.recorded, use.work.stream) > 0) continue;
    State().fault = c10::str("simulated GPU: memory was freed while ", use.operation, " on ",
                             use.work.stream, " may still have been using it");
  }
}

void CheckRoom(c10::Device device, size_t bytes) {
  const c10::Device allowed = State().only_device.value_or(device);
  TORCH_CHECK(allowed == device, "simulated GPU: this process has opened ", allowed,
              ", but allocates on ", device);
  TORCH_CHECK_WITH(OutOfMemoryError,
                   std::cmp_less_equal(bytes, Capacity(device) - AllocatedBytes(device)), device,
                   " is out of memory. Tried to allocate ", bytes, " bytes");
}

class OnDevice final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const auto lock = Lock();
    CheckRoom(CurrentDevice(), bytes);
    c10::Storage host(c10::Storage::use_byte_size_t(), bytes, c10::GetDefaultCPUAllocator());
    if (bytes > 0) std::memset(host.mutable_data(), 0xFF, std::min(bytes, kMostFilledBytes));
    return Adopt(std::move(host), CurrentDevice());
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(HostAddress(to), HostAddress(from), bytes);
  }
};

class Pinned final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    auto* owner = new Owner{c10::GetDefaultCPUAllocator()->allocate(bytes)};
    owner->pin = Pin(owner->memory.get(), bytes);
    return {owner->memory.get(), owner, [](void* context) { delete static_cast<Owner*>(context); },
            c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  struct Owner {
    c10::DataPtr memory;
    std::shared_ptr<void> pin;
  };
};

}  // namespace

c10::Allocator* DeviceAllocator() {
  static auto* allocator = new OnDevice;
  return allocator;
}

c10::DataPtr Adopt(c10::Storage host, c10::Device device) {
  if (host.nbytes() == 0) return {nullptr, device};
  const auto lock = Lock();
  CheckRoom(device, host.nbytes());
  State().allocated[device.index()] += static_cast<int64_t>(host.nbytes());
  State().peak[device.index()] = std::max(PeakBytes(device), AllocatedBytes(device));
  const uintptr_t begin = Number(host.data()) | kDeviceBit;
  const c10::Stream stream = CurrentStream(device);
  // A caching allocator hands out memory that the stream's earlier work may still be using.
  const Use earlier = {begin, begin + host.nbytes(), Access::kWrite, LastWorkOn(stream),
                       "an earlier owner of this memory"};
  State().blocks.emplace(begin, Block{std::move(host), stream, {}, {earlier}});
  return {Address(begin), Address(begin), Free, device};
}

void* HostAddress(const void* on_device) { return Address(Number(on_device) & ~kDeviceBit); }

void AllowOnly(c10::Device device) {
  const auto lock = Lock();
  State().only_device = device;
}

int64_t Capacity(c10::Device device) {
  static const auto* const mebibytes = [] {
    const char* setting = std::getenv("SIMULATED_GPU_MIB");
    std::istringstream list(setting != nullptr ? setting : "");
    auto* amounts = new std::vector<int64_t>;
    for (std::string word; std::getline(list, word, ',');) amounts->push_back(std::stoll(word));
    if (amounts->empty()) amounts->push_back(kDefaultMebibytes);
    return amounts;
  }();
  return (*mebibytes)[std::min<size_t>(device.index(), mebibytes->size() - 1)] << 20;
}

int64_t AllocatedBytes(c10::Device device) {
  const auto lock = Lock();
  return State().allocated[device.index()];
}

int64_t PeakBytes(c10::Device device) {
  const auto lock = Lock();
  return State().peak[device.index()];
}

void ResetPeak(c10::Device device) {
  const auto lock = Lock();
  State().peak[device.index()] = AllocatedBytes(device);
}

void Touch(const at::Tensor& tensor, Access access, const Work& work, std::string_view operation) {
  const auto lock = Lock();
  const std::string fault = std::exchange(State().fault, {});
  TORCH_CHECK(fault.empty(), fault);
  if (tensor.numel() == 0) return;
  int64_t last = 0;
  for (int64_t i = 0; i < tensor.dim(); ++i) last += (tensor.size(i) - 1) * tensor.stride(i);
  const uintptr_t begin = Number(tensor.const_data_ptr());
  const Use use = {begin, begin + (last + 1) * tensor.element_size(), access, work, operation};

  std::vector<Use>& uses = BlockAt(begin).uses;
  for (const Use& earlier : uses) {
    const bool conflicts = earlier.begin < use.end && use.begin < earlier.end &&
                           (access == Access::kWrite || earlier.access == Access::kWrite);
    TORCH_CHECK(!conflicts || Precedes(earlier.work, work.stream), "simulated GPU: ", operation,
                " on ", work.stream, " has not waited for ", earlier.operation, " on ",
                earlier.work.stream);
  }
  // Whatever would conflict with a use that this one covers conflicts with this one too.
  std::erase_if(uses, [&](const Use& earlier) {
    const bool covered = use.begin <= earlier.begin && earlier.end <= use.end &&
                         (access == Access::kWrite ||
                          (earlier.access == access && earlier.work.stream == work.stream));
    return covered || HostHasWaitedFor(earlier.work);
  });
  uses.push_back(use);
}

void RecordStream(const void* on_device, const c10::Stream& stream) {
  const auto lock = Lock();
  if (on_device != nullptr) BlockAt(Number(on_device)).recorded.push_back(stream);
}

c10::Allocator* PinnedAllocator() {
  static auto* allocator = new Pinned;
  return allocator;
}

std::shared_ptr<void> Pin(void* on_host, size_t bytes) {
  const auto lock = Lock();
  State().pinned_ends[Number(on_host)] = Number(on_host) + bytes;
  return {on_host, [](void* pinned) {
            const auto unpinning = Lock();
            State().pinned_ends.erase(Number(pinned));
          }};
}

bool IsPinned(const void* on_host) {
  const auto lock = Lock();
  const auto next = State().pinned_ends.upper_bound(Number(on_host));
  return next != State().pinned_ends.begin() && Number(on_host) < std::prev(next)->second;
}

}  // namespace gradsum::simulator
