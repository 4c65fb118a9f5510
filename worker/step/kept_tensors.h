#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "gradsum/v1/model.pb.h"
#include "gradsum/v1/step.pb.h"

namespace gradsum {

// Keeps a device's buffers and frozen parameters at the values that the coordinator has committed.
// What forward does to a buffer lasts only if the coordinator sends it back. Throws.
class KeptTensors {
 public:
  // `tensors` are those of `schema.kept`.
  KeptTensors(std::vector<at::Tensor> tensors, const v1::Schema& schema, bool in_groups);

  std::string Bytes(int tensor) const;
  uint64_t Hash(int tensor) const;

  // Takes the next piece of a committed value.
  void Receive(const v1::KeptPiece& piece);

  // Gives the buffers their committed values. Call it before each forward.
  void Restore();

  // Adds the buffers that differ from their committed values to `report`, whose samples are
  // set. Call it after each forward, or Restore won't know of the changes.
  void NoteChanges(v1::Report& report);

 private:
  struct Buffer {
    std::string name;
    std::string committed;
    std::string actual;
    // In groups, these are combined instead of compared.
    bool is_statistic = false;
    bool counts_batches = false;
  };

  void Write(int tensor, const std::string& bytes);

  std::vector<at::Tensor> tensors_;
  std::vector<Buffer> buffers_;
  std::string arriving_;
};

}  // namespace gradsum
