#include "worker/collective/host_collective.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <stdexcept>
#include <system_error>
#include <utility>

#include <absl/time/clock.h>

#include "common/base/futex.h"
#include "common/base/shared_memory.h"
#include "common/tensor/wrap.h"

namespace gradsum {
namespace {

// Larger tensors go through a rank's slot in pieces.
constexpr int64_t kSlotBytes = 4 << 20;
constexpr int64_t kHeaderBytes = 4096;
// A device with no samples waits here for the whole of the others' step, compiling included.
constexpr absl::Duration kDeadline = absl::Minutes(30);

// Not ValueOrThrow, whose library brings Protobuf messages, which a GPU runtime must not hold
// again.
template <typename T>
T Checked(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(std::string(result.status().message()));
  return *std::move(result);
}

// A barrier between processes, which lies in shared memory that starts as zeros. Unlike pthread's,
// it has a deadline and can be broken.
class ProcessBarrier {
 public:
  // Throws if the barrier is broken, or if the others miss the deadline. One thread at a time.
  void ArriveAndWait(uint32_t processes) {
    const uint32_t generation = generation_;
    ThrowIfBroken();
    if (++waiting_ == processes) {
      waiting_ = 0;
      Open();
    }
    const absl::Time deadline = absl::Now() + kDeadline;
    while (generation_ == generation) {
      const absl::Duration left = deadline - absl::Now();
      if (left <= absl::ZeroDuration()) {
        throw std::system_error(std::make_error_code(std::errc::timed_out),
                                "waiting for the worker's other devices");
      }
      AwaitChange(generation_, generation, left);
    }
    ThrowIfBroken();
  }

  // Releases the waiters in every process, for good.
  void Break() {
    broken_ = true;
    Open();
  }

  void ThrowIfBroken() const {
    if (!broken_) return;
    throw std::system_error(std::make_error_code(std::errc::connection_aborted),
                            "the worker's devices were disconnected");
  }

 private:
  void Open() {
    ++generation_;
    AnnounceChange(generation_);
  }

  // Counts the openings of the barrier. Waiters sleep on it.
  std::atomic<uint32_t> generation_;
  std::atomic<uint32_t> waiting_;
  std::atomic<bool> broken_;
};

// The shared memory holds a barrier, and then a slot for each rank.
class HostCollective final : public Collective {
 public:
  HostCollective(std::shared_ptr<SharedMemory> memory, int rank, int ranks)
      : memory_(std::move(memory)),
        rank_(rank),
        ranks_(ranks),
        barrier_(*reinterpret_cast<ProcessBarrier*>(memory_->bytes().data())),
        slots_(WrapBytes(memory_->bytes().subspan(kHeaderBytes)).view({ranks, kSlotBytes})) {}

  void Sum(const at::Tensor& values) override { Transfer(values, {0, ranks_}, values); }

  void Gather(const at::Tensor& own, const at::Tensor& all) override {
    const at::Tensor parts = all.view({ranks_, own.numel()});
    for (int sender = 0; sender < ranks_; ++sender) {
      Transfer(own, {sender, sender + 1}, parts[sender]);
    }
  }

  void ReduceScatter(const at::Tensor& all, const at::Tensor& own) override {
    const at::Tensor parts = all.view({ranks_, own.numel()});
    for (int receiver = 0; receiver < ranks_; ++receiver) {
      Transfer(parts[receiver], {0, ranks_}, receiver == rank_ ? own : at::Tensor());
    }
  }

  void CheckHealth() override { barrier_.ThrowIfBroken(); }
  void Abort() override { barrier_.Break(); }

 private:
  struct Ranks {
    int begin = 0;
    int end = 0;
  };

  // Writes the sum of the senders' `input` to `output`, unless `output` is undefined.
  void Transfer(const at::Tensor& input, Ranks senders, const at::Tensor& output) {
    const at::Tensor slots = slots_.view(input.scalar_type());
    for (int64_t begin = 0; begin < input.numel(); begin += slots.size(1)) {
      const int64_t size = std::min(slots.size(1), input.numel() - begin);
      const auto slot = [&](int rank) { return slots[rank].narrow(0, 0, size); };
      if (rank_ >= senders.begin && rank_ < senders.end) {
        slot(rank_).copy_(input.view(-1).narrow(0, begin, size));
      }
      barrier_.ArriveAndWait(ranks_);
      if (output.defined()) {
        at::Tensor sum = slot(senders.begin);
        for (int rank = senders.begin + 1; rank < senders.end; ++rank) sum = sum.add(slot(rank));
        output.view(-1).narrow(0, begin, size).copy_(sum);
      }
      barrier_.ArriveAndWait(ranks_);
    }
  }

  const std::shared_ptr<SharedMemory> memory_;
  const int rank_;
  const int ranks_;
  ProcessBarrier& barrier_;
  const at::Tensor slots_;
};

class HostInterconnect final : public Interconnect {
 public:
  std::string MakeRendezvous() override {
    file_ = Checked(NewMemoryFile());
    return PathOfMemoryFile(file_);
  }

  std::unique_ptr<Collective> Connect(const std::string& rendezvous, int rank, int ranks) override {
    return std::make_unique<HostCollective>(
        Checked(SharedMemory::Map(Checked(OpenMemoryFile(rendezvous)),
                                  kHeaderBytes + ranks * kSlotBytes)),
        rank, ranks);
  }

 private:
  UniqueFd file_;
};

}  // namespace

std::unique_ptr<Interconnect> MakeHostInterconnect() {
  return std::make_unique<HostInterconnect>();
}

}  // namespace gradsum
