#pragma once

#include <cstdint>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "common/protocol/snapshot.h"

namespace gradsum {

// What the entries of SnapshotHeader.model are.
struct SnapshotContents {
  struct Parameter {
    // An index into Schema.parameters.
    int index = 0;
    // The header's entry. Its type is that of WeightsOf, or the parameter's own.
    const v1::TensorSpec* spec = nullptr;
  };

  // Indices into Schema.untrained, ascending.
  std::vector<int> untrained;
  // Every parameter, in the snapshot's order, which need not be the schema's.
  std::vector<Parameter> parameters;
};

// Checks all of a header, which may come from the network. kDataLoss if it doesn't fit the schema.
absl::StatusOr<SnapshotContents> CheckSnapshotHeader(const v1::Schema& schema,
                                                     const v1::SnapshotHeader& header);

// Reads the snapshot's next tensor, which is `spec`, in pieces of whole elements.
absl::Status ReadInPieces(
    SnapshotSource& snapshot, const v1::TensorSpec& spec,
    absl::FunctionRef<absl::Status(int64_t offset, absl::string_view bytes)> take);

}  // namespace gradsum
