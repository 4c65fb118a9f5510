#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "gradsum/v1/model.pb.h"
#include "gradsum/v1/step.pb.h"

namespace gradsum {

// Keeps a device's buffers and frozen parameters at the values that the coordinator has committed.
// What forward does to a buffer lasts only if the coordinator sends it back. Throws.
//
// Forward may change a frozen parameter too, such as a teacher's. Unless they are large, these are
// treated as buffers at first, and for good if any of them changes.
class KeptTensors {
 public:
  // `tensors` are those of `schema.kept`.
  KeptTensors(std::vector<at::Tensor> tensors, const v1::Schema& schema, bool averages_statistics);

  // How many of the first tensors are treated as buffers.
  int watched() const { return static_cast<int>(buffers_.size()); }
  bool watches_frozen() const { return watched() > true_buffers_; }

  std::string Bytes(int tensor) const;
  uint64_t Hash(int tensor) const;

  // Takes the next piece of a committed value.
  void Receive(const v1::KeptPiece& piece);

  // Makes the committed values with these changes count as committed, until the next call.
  void RunAhead(const google::protobuf::RepeatedPtrField<v1::BufferChange>& changes);

  // Gives the buffers their committed values. Call it before each forward.
  void Restore();

  // Adds the buffers that differ from their committed values to `report`, whose samples are
  // set. Call it after each forward, or Restore won't know of the changes.
  void NoteChanges(v1::Report& report);
  // Throws if the changes in `report` are too large to be sent.
  void CheckSize(const v1::Report& report) const;

  // Call it after the trial pass. That leaves a teacher as it is if it starts as a copy of some of
  // the `trained` parameters, so such frozen ones are watched for a few steps more.
  void EndTrial(const std::vector<at::Tensor>& trained);
  // Call it after each training step that the device has had samples of.
  void EndStep();

 private:
  struct Buffer {
    std::string name;
    std::string committed;
    std::string actual;
    // In groups or local steps, these are combined instead of compared.
    bool is_statistic = false;
    bool counts_batches = false;
    std::optional<std::string> ahead;

    const std::string& start() const { return ahead ? *ahead : committed; }
  };

  void Write(int tensor, const std::string& bytes);

  std::vector<at::Tensor> tensors_;
  std::vector<const void*> addresses_;
  std::vector<Buffer> buffers_;
  const int true_buffers_;
  int64_t steps_ = 0;
  bool frozen_changed_ = false;
  std::string arriving_;
};

}  // namespace gradsum
