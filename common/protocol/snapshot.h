#pragma once

#include <cstddef>
#include <string>

#include <absl/status/status.h>
#include <absl/types/span.h>

#include "gradsum/v1/state.pb.h"

namespace gradsum {

// The most bytes in one part of a snapshot, and the most parts that may be on their way.
inline constexpr size_t kSnapshotPartBytes = 1 << 20;
inline constexpr int kSnapshotWindow = 4;

// Followed by a number: the name of one of the tensors of SnapshotHeader.task_state.
inline constexpr char kTaskTensorPrefix[] = "gradsum.state.";

inline std::string NameOfTaskTensor(size_t index) {
  return kTaskTensorPrefix + std::to_string(index);
}

// A snapshot that is read from its front to its end.
class SnapshotSource {
 public:
  virtual ~SnapshotSource() = default;

  virtual const v1::SnapshotHeader& header() const = 0;
  // Fills `bytes` with the next bytes of the header's tensors.
  virtual absl::Status Read(absl::Span<char> bytes) = 0;
};

}  // namespace gradsum
