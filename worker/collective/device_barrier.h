#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "common/base/shared_memory.h"

namespace gradsum {

// Where a worker's devices that have samples meet in mid-step, in shared memory. Only their
// processes meet, so nobody waits for a GPU. Each round opens for all of them or for none, even if
// the attempt is dropped meanwhile, so devices that pass it can safely start a collective.
class DeviceBarrier {
 public:
  // What a device brings to a round. The others may read it until they arrive at the next.
  struct Slot {
    // Devices that have come for the same reason have the same key.
    uint64_t key;
    // How many buckets of the gradient the device could hand over.
    int finished_buckets;
    // For a gather: how many bytes the device has in all. `numbers` holds this round's piece.
    size_t bytes;
    std::array<double, 1 << 13> numbers;
  };
  enum class State : uint8_t { kClosed, kOpen, kDropped };

  // `file` is from NewMemoryFile, or the same file opened again.
  static absl::StatusOr<DeviceBarrier> Map(UniqueFd file, int devices);

  // For the agent, while no device is at work. Rounds then count from 0.
  void Reset() const { word() = 0; }
  // No further round opens until Reset. Anyone may call it.
  void Drop() const;
  bool is_dropped() const { return (word() & kDroppedBit) != 0; }

  Slot& SlotOf(int rank, int round) const;
  // Call it once per round. `devices` is how many take part.
  void Arrive(int devices) const;
  // Returns kClosed only after `timeout`.
  State Await(int round, int devices, absl::Duration timeout) const;

  const UniqueFd& file() const { return memory_->file(); }

 private:
  static constexpr uint32_t kDroppedBit = 1U << 31;

  explicit DeviceBarrier(std::shared_ptr<SharedMemory> memory) : memory_(std::move(memory)) {}

  // The number of arrivals since Reset, and kDroppedBit.
  std::atomic<uint32_t>& word() const {
    return *reinterpret_cast<std::atomic<uint32_t>*>(memory_->bytes().data());
  }

  std::shared_ptr<SharedMemory> memory_;
};

}  // namespace gradsum
