#include "worker/collective/device_barrier.h"

#include <algorithm>
#include <utility>

#include <absl/time/clock.h>

#include "common/base/futex.h"
#include "common/base/spin.h"
#include "common/base/status.h"

namespace gradsum {
namespace {

constexpr size_t kHeaderBytes = 64;
// A device may fill its slot for the next round while another still reads the last.
constexpr int kSlotsPerDevice = 2;

}  // namespace

absl::StatusOr<DeviceBarrier> DeviceBarrier::Map(UniqueFd file, int devices) {
  const size_t bytes = kHeaderBytes + sizeof(Slot) * kSlotsPerDevice * devices;
  GRADSUM_ASSIGN_OR_RETURN(auto memory, SharedMemory::Map(std::move(file), bytes));
  return DeviceBarrier(std::move(memory));
}

void DeviceBarrier::Drop() const {
  word() |= kDroppedBit;
  AnnounceChange(word());
}

DeviceBarrier::Slot& DeviceBarrier::SlotOf(int rank, int round) const {
  auto* slots = reinterpret_cast<Slot*>(memory_->bytes().data() + kHeaderBytes);
  return slots[rank * kSlotsPerDevice + round % kSlotsPerDevice];
}

void DeviceBarrier::Arrive(int devices) const {
  uint32_t seen = word();
  do {
    if ((seen & kDroppedBit) != 0) return;
  } while (!word().compare_exchange_weak(seen, seen + 1));
  if (devices > 1 && (seen + 1) % devices == 0) AnnounceChange(word());
}

DeviceBarrier::State DeviceBarrier::Await(int round, int devices, absl::Duration timeout) const {
  uint32_t seen = 0;
  const auto state = [&] {
    seen = word();
    if (std::cmp_greater_equal(seen & ~kDroppedBit, (round + 1) * devices)) return State::kOpen;
    return (seen & kDroppedBit) != 0 ? State::kDropped : State::kClosed;
  };
  const absl::Time deadline = absl::Now() + timeout;
  SpinUntil([&] { return state() != State::kClosed; });
  while (state() == State::kClosed && absl::Now() < deadline) {
    AwaitChange(word(), seen, std::max(deadline - absl::Now(), absl::ZeroDuration()));
  }
  return state();
}

}  // namespace gradsum
