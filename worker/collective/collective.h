#pragma once

#include <memory>
#include <string>

#include <ATen/core/Tensor.h>

namespace gradsum {

// Sums and gathers tensors among the devices of one worker, each of which has a rank.
//
// Every rank must make the same calls in the same order, with contiguous tensors of the same type
// and size. The work is ordered on the current stream of the tensors' device. A call may block
// until every rank has made it, so a caller must not owe another rank anything else at that time.
// Methods throw.
class Collective {
 public:
  virtual ~Collective() = default;

  // Replaces `values` with their sum over the ranks.
  virtual void Sum(const at::Tensor& values) = 0;

  // In these two, `own` may be this rank's part of `all`.
  //
  // Fills `all` with every rank's `own`, in the order of the ranks.
  virtual void Gather(const at::Tensor& own, const at::Tensor& all) = 0;
  // Sums `all` over the ranks, cuts the sum into equal parts, and gives each rank its part.
  virtual void ReduceScatter(const at::Tensor& all, const at::Tensor& own) = 0;

  // Throws if a call has failed in the background, or after Abort. Any thread may call it.
  virtual void CheckHealth() = 0;
  // Ends the work that waits for another rank, and makes later calls throw. Any thread may call it.
  // With NCCL it waits for a first call of each kind, in which the ranks connect.
  virtual void Abort() = 0;
};

// A way for a worker's devices to reach each other.
class Interconnect {
 public:
  virtual ~Interconnect() = default;

  // Rank 0 calls this and passes the result on. It is valid for as long as this object lives.
  virtual std::string MakeRendezvous() = 0;
  // May wait for every rank. The calling thread's current device must be the rank's own.
  virtual std::unique_ptr<Collective> Connect(const std::string& rendezvous, int rank,
                                              int ranks) = 0;
};

}  // namespace gradsum
