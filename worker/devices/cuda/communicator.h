#pragma once

#include <cstdint>
#include <mutex>
#include <string>

#include <cuda_runtime_api.h>
#include <nccl.h>

namespace gradsum {

// An NCCL communicator whose root is rank 0. Methods throw, and any thread may call them.
class Communicator {
 public:
  static std::string NewId();

  // Waits for all ranks. It uses the calling thread's current device.
  Communicator(const std::string& id, int rank, int ranks);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { Abort(); }

  // Both work in place, and return once the work is on `stream`.
  void Reduce(float* values, int64_t count, cudaStream_t stream);
  void Broadcast(float* values, int64_t count, cudaStream_t stream);

  // Throws if a collective has failed in the background, or after Abort.
  void CheckHealth();

  // Ends the collectives under way.
  void Abort();

 private:
  ncclComm_t Live() const;

  // NCCL allows one thread at a time per communicator.
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
};

}  // namespace gradsum
