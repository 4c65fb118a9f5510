#include "worker/devices/cuda/communicator.h"

#include <cstring>
#include <stdexcept>
#include <utility>

namespace gradsum {
namespace {

void Check(ncclResult_t result, const std::string& what) {
  if (result == ncclSuccess) return;
  throw std::runtime_error("NCCL failed to " + what + ": " + ncclGetErrorString(result) + " " +
                           ncclGetLastError(nullptr));
}

}  // namespace

std::string Communicator::NewId() {
  ncclUniqueId id;
  Check(ncclGetUniqueId(&id), "make an id");
  return {id.internal, sizeof(id.internal)};
}

Communicator::Communicator(const std::string& id, int rank, int ranks) {
  ncclUniqueId unique_id;
  if (id.size() != sizeof(unique_id.internal)) throw std::invalid_argument("malformed NCCL id");
  std::memcpy(unique_id.internal, id.data(), id.size());
  Check(ncclCommInitRank(&comm_, ranks, unique_id, rank), "connect the worker's GPUs");
}

void Communicator::Reduce(float* values, int64_t count, cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  Check(ncclReduce(values, values, count, ncclFloat32, ncclSum, 0, Live(), stream), "reduce");
}

void Communicator::Broadcast(float* values, int64_t count, cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  Check(ncclBroadcast(values, values, count, ncclFloat32, 0, Live(), stream), "broadcast");
}

void Communicator::CheckHealth() {
  const std::lock_guard lock(mutex_);
  ncclResult_t background = ncclSuccess;
  Check(ncclCommGetAsyncError(Live(), &background), "report its state");
  Check(background, "finish a collective");
}

void Communicator::Abort() {
  const std::lock_guard lock(mutex_);
  if (comm_ != nullptr) ncclCommAbort(std::exchange(comm_, nullptr));
}

ncclComm_t Communicator::Live() const {
  if (comm_ == nullptr) throw std::runtime_error("the worker's GPUs were disconnected");
  return comm_;
}

}  // namespace gradsum
