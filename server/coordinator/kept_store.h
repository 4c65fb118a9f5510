#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "gradsum/v1/model.pb.h"
#include "gradsum/v1/step.pb.h"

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

  // Checks that each of the report's buffers fits, and stores them.
  absl::Status Commit(const v1::Report& report);

  // What a newly loaded worker holds already, judging by its hashes.
  Holdings HoldingsOf(const v1::Description& worker) const;

  // The pieces that bring a worker up to date. Updates `holdings`.
  std::vector<v1::KeptPiece> CatchUp(Holdings& holdings) const;

  const std::string& bytes(int tensor) const { return tensors_[tensor].bytes; }

 private:
  struct Tensor {
    std::string bytes;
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
