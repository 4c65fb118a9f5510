#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "gradsum/v1/model.pb.h"
#include "gradsum/v1/step.pb.h"
#include "server/checkpoint/checkpoint_store.h"

namespace gradsum {

// The committed bytes of the buffers and frozen parameters, each with the attempt that set them.
class KeptStore {
 public:
  // What a worker holds: for each tensor, the attempt that set it.
  using Holdings = std::vector<uint64_t>;

  KeptStore() = default;
  // Empty, awaiting an upload from a worker that describes its tensors with `source`.
  KeptStore(const v1::Description& source, uint64_t attempt);

  // Takes the next piece of the upload.
  absl::Status Append(const v1::KeptPiece& piece);
  bool Whole() const;

  // Takes a checkpoint's bytes in place of an upload.
  void Restore(const KeptBytes& bytes);

  // Whether each of a share's buffers is the model's and has its size.
  absl::Status Check(const v1::Report& report) const;
  // Stores the buffers of a sum of checked reports. `base` has the values that their forward
  // started from, if there have been commits since: added to newer ones, its changes would
  // overshoot.
  void Commit(const v1::Report& report, const KeptBytes& base = {});

  // What a newly loaded worker holds already, judging by its hashes.
  Holdings HoldingsOf(const v1::Description& worker) const;

  // The pieces that bring a worker up to date. Updates `holdings`.
  std::vector<v1::KeptPiece> CatchUp(Holdings& holdings) const;

  // Copies nothing, and isn't changed by later commits.
  KeptBytes Snapshot() const;

 private:
  struct Tensor {
    // Replaced, not changed, once it is whole.
    std::shared_ptr<const std::string> bytes;
    std::string arriving;
    size_t size = 0;
    v1::Dtype dtype = v1::DTYPE_UNSPECIFIED;
    uint64_t uploaded_hash = 0;
    uint64_t set_by = 0;
  };

  std::vector<Tensor> tensors_;
  int buffers_ = 0;
  uint64_t upload_ = 0;
};

}  // namespace gradsum
