#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "server/checkpoint/checkpoint_store.h"
#include "server/coordinator/commands.h"

namespace gradsum {

// The committed bytes of the buffers, frozen parameters and attributes, each with the attempt that
// set them.
class ModelStateStore {
 public:
  // What a worker holds: for each tensor and attribute, the attempt that set it.
  struct Versions {
    std::vector<uint64_t> tensors;
    std::map<std::string, uint64_t> attributes;
  };

  ModelStateStore() = default;
  // Empty, awaiting an upload from a worker that describes its tensors with `source`.
  ModelStateStore(const v1::Description& source, uint64_t attempt);

  // Takes the next piece of the upload.
  absl::Status Append(const v1::StatePiece& piece);
  bool Whole() const;

  // Takes a checkpoint's bytes in place of an upload.
  void Restore(const StoredCheckpoint& stored);

  // Whether each of a share's changes is to a tensor of the model and has its size, or to an
  // attribute that there is room for.
  absl::Status Check(const v1::Report& report) const;
  // Stores the changes in a sum of checked reports. `base` has the values that their forward
  // started from, if there have been commits since: added to newer ones, its changes would
  // overshoot.
  void Commit(const v1::Report& report, const UntrainedBytes& base = {});

  // What a newly loaded worker holds already, judging by its hashes.
  Versions VersionsOf(const v1::Description& worker) const;

  // Sends a worker what it lacks, and updates `versions`.
  void CatchUp(MemberId worker, Versions& versions, Outbox& out) const;

  // Copies nothing, and isn't changed by later commits.
  UntrainedBytes Snapshot() const;
  // For each tensor, whether it is as it was uploaded or restored.
  std::vector<bool> Unchanged() const;
  void AddAttributesTo(v1::Checkpoint& checkpoint) const;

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

  struct Attribute {
    std::string bytes;
    uint64_t set_by = 0;
  };

  std::vector<Tensor> tensors_;
  std::map<std::string, Attribute> attributes_;
  uint64_t upload_ = 0;
};

}  // namespace gradsum
