#include "worker/cuda/nccl_collective.h"

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

#include <c10/cuda/CUDAStream.h>
#include <nccl.h>

namespace gradsum {
namespace {

// StatusOfError knows the words "NCCL failed".
void Check(ncclResult_t result, const std::string& what) {
  if (result == ncclSuccess) return;
  throw std::runtime_error("NCCL failed to " + what + ": " + ncclGetErrorString(result) + " " +
                           ncclGetLastError(nullptr));
}

ncclDataType_t TypeToSum(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return ncclFloat32;
    case at::kDouble:
      return ncclFloat64;
    case at::kHalf:
      return ncclFloat16;
    case at::kBFloat16:
      return ncclBfloat16;
    case at::kInt:
      return ncclInt32;
    case at::kLong:
      return ncclInt64;
    default:
      throw std::invalid_argument(std::string("NCCL can't sum ") + toString(tensor.scalar_type()));
  }
}

cudaStream_t StreamOf(const at::Tensor& tensor) {
  return c10::cuda::getCurrentCUDAStream(tensor.device().index());
}

class NcclCollective final : public Collective {
 public:
  NcclCollective(const ncclUniqueId& id, int rank, int ranks) {
    Check(ncclCommInitRank(&comm_, ranks, id, rank), "connect the worker's GPUs");
  }
  NcclCollective(const NcclCollective&) = delete;
  NcclCollective& operator=(const NcclCollective&) = delete;
  ~NcclCollective() override { Abort(); }

  void Sum(const at::Tensor& values) override {
    const std::lock_guard lock(mutex_);
    void* data = values.data_ptr();
    Check(ncclAllReduce(data, data, values.numel(), TypeToSum(values), ncclSum, Live(),
                        StreamOf(values)),
          "sum");
  }

  void Gather(const at::Tensor& own, const at::Tensor& all) override {
    const std::lock_guard lock(mutex_);
    Check(ncclAllGather(own.data_ptr(), all.data_ptr(), own.nbytes(), ncclUint8, Live(),
                        StreamOf(own)),
          "gather");
  }

  void ReduceScatter(const at::Tensor& all, const at::Tensor& own) override {
    const std::lock_guard lock(mutex_);
    Check(ncclReduceScatter(all.data_ptr(), own.data_ptr(), own.numel(), TypeToSum(own), ncclSum,
                            Live(), StreamOf(own)),
          "reduce and scatter");
  }

  void CheckHealth() override {
    const std::lock_guard lock(mutex_);
    ncclResult_t background = ncclSuccess;
    Check(ncclCommGetAsyncError(Live(), &background), "report its state");
    Check(background, "finish a collective");
  }

  void Abort() override {
    const std::lock_guard lock(mutex_);
    if (comm_ != nullptr) ncclCommAbort(std::exchange(comm_, nullptr));
  }

 private:
  ncclComm_t Live() const {
    if (comm_ == nullptr) throw std::runtime_error("NCCL failed: the GPUs were disconnected");
    return comm_;
  }

  // NCCL allows one thread at a time per communicator.
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
};

class NcclInterconnect final : public Interconnect {
 public:
  // NCCL's sockets have no authentication, and a worker's GPUs are all on one host. So whatever a
  // cluster has set for its other jobs, NCCL listens on loopback only, and offers no status port.
  NcclInterconnect() {
    setenv("NCCL_SOCKET_IFNAME", "=lo", /*replace=*/1);
    setenv("NCCL_NET", "Socket", /*replace=*/1);
    setenv("NCCL_RAS_ENABLE", "0", /*replace=*/1);
    unsetenv("NCCL_COMM_ID");
  }

  std::string MakeRendezvous() override {
    ncclUniqueId id;
    Check(ncclGetUniqueId(&id), "make an id");
    return {id.internal, sizeof(id.internal)};
  }

  std::unique_ptr<Collective> Connect(const std::string& rendezvous, int rank, int ranks) override {
    ncclUniqueId id;
    if (rendezvous.size() != sizeof(id.internal)) throw std::invalid_argument("malformed NCCL id");
    std::memcpy(id.internal, rendezvous.data(), rendezvous.size());
    return std::make_unique<NcclCollective>(id, rank, ranks);
  }
};

}  // namespace

std::unique_ptr<Interconnect> MakeNcclInterconnect() {
  return std::make_unique<NcclInterconnect>();
}

}  // namespace gradsum
