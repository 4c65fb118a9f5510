#pragma once

#include <absl/status/statusor.h>

#include "common/base/status.h"
#include "server/checkpoint/checkpoint_folders.h"
#include "server/checkpoint/checkpoint_store.h"
#include "server/checkpoint/safetensors_reader.h"

namespace gradsum {

// A checkpoint's tensor files, open for reading.
struct CheckpointFiles {
  static absl::StatusOr<CheckpointFiles> Open(const StoredCheckpoint& stored) {
    CheckpointFiles files;
    GRADSUM_ASSIGN_OR_RETURN(files.model, SafetensorsReader::Open(stored.folder / kModelFile));
    GRADSUM_ASSIGN_OR_RETURN(files.optimizer,
                             SafetensorsReader::Open(stored.folder / kOptimizerFile));
    if (!stored.frozen.empty()) {
      GRADSUM_ASSIGN_OR_RETURN(files.frozen, SafetensorsReader::Open(stored.frozen));
    }
    return files;
  }

  // A model's tensor is in the checkpoint's own file, or else in the run's frozen file.
  SafetensorsReader& With(const v1::TensorSpec& spec) {
    return model.Has(spec) || !frozen.Has(spec) ? model : frozen;
  }

  SafetensorsReader model;
  SafetensorsReader optimizer;
  SafetensorsReader frozen;
};

}  // namespace gradsum
