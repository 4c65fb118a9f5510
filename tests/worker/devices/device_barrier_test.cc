#include "worker/collective/device_barrier.h"

#include <array>
#include <thread>

#include <gmock/gmock.h>

namespace gradsum {
namespace {

using State = DeviceBarrier::State;

constexpr int kDevices = 3;

DeviceBarrier NewBarrier() { return DeviceBarrier::Map(NewMemoryFile().value(), kDevices).value(); }

TEST(DeviceBarrier, OpensOnceTheDevicesWithSamplesHaveCome) {
  const DeviceBarrier barrier = NewBarrier();
  barrier.Arrive(2);
  EXPECT_EQ(barrier.Await(0, 2, absl::ZeroDuration()), State::kClosed);
  barrier.Arrive(2);
  // The first device may look only after the drop.
  barrier.Drop();
  EXPECT_EQ(barrier.Await(0, 2, absl::ZeroDuration()), State::kOpen);
  barrier.Arrive(2);
  barrier.Arrive(2);
  EXPECT_EQ(barrier.Await(1, 2, absl::ZeroDuration()), State::kDropped);
}

// Otherwise some GPUs would start a collective that the others never join.
TEST(DeviceBarrier, AllDevicesPassTheSameRoundsWheneverItIsDropped) {
  const DeviceBarrier barrier = NewBarrier();
  for (int last = 0; last < 30; ++last) {
    barrier.Reset();
    std::array<int, kDevices> passed = {};
    std::array<std::jthread, kDevices> devices;
    for (int rank = 0; rank < kDevices; ++rank) {
      devices[rank] = std::jthread([&, rank] {
        for (int& round = passed[rank];; ++round) {
          barrier.SlotOf(rank, round).key = round;
          barrier.Arrive(kDevices);
          if (rank == 0 && round == last) barrier.Drop();
          if (barrier.Await(round, kDevices, absl::Seconds(30)) != State::kOpen) return;
          EXPECT_EQ(barrier.SlotOf((rank + 1) % kDevices, round).key, round);
        }
      });
    }
    for (std::jthread& device : devices) device.join();
    EXPECT_THAT(passed, testing::Each(passed[0]));
    EXPECT_THAT(passed[0], testing::AnyOf(last, last + 1));
  }
}

}  // namespace
}  // namespace gradsum
