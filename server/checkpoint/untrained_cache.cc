#include "server/checkpoint/untrained_cache.h"

#include <algorithm>
#include <memory>
#include <string>

#include "common/base/status.h"
#include "common/layout/tensor_spec.h"
#include "server/checkpoint/snapshot_reading.h"

namespace gradsum {

absl::StatusOr<UntrainedBytes> UntrainedCache::Read(const v1::Schema& schema,
                                                    SnapshotSource& snapshot) {
  GRADSUM_ASSIGN_OR_RETURN(const SnapshotContents contents,
                           CheckSnapshotHeader(schema, snapshot.header()));
  UntrainedBytes tensors = tensors_;
  // Those of another schema would be in the wrong places.
  if (std::ssize(tensors) != schema.untrained_size()) {
    tensors.assign(schema.untrained_size(), nullptr);
  }
  for (int i = 0; i < schema.untrained_size(); ++i) {
    const v1::TensorSpec& spec = schema.untrained(i);
    if (!std::ranges::binary_search(contents.untrained, i)) {
      if (tensors[i] && std::ssize(*tensors[i]) == ByteCount(spec) &&
          snapshot.header().untrained_hashes(i) != 0) {
        continue;
      }
      return absl::DataLossError(absl::StrCat("the snapshot leaves out \"", spec.names(0),
                                              "\", whose value the server doesn't have"));
    }
    std::string bytes;
    bytes.reserve(ByteCount(spec));
    GRADSUM_RETURN_IF_ERROR(ReadInPieces(snapshot, spec, [&](int64_t, absl::string_view piece) {
      bytes.append(piece.data(), piece.size());
      return absl::OkStatus();
    }));
    if (!tensors[i] || *tensors[i] != bytes) {
      tensors[i] = std::make_shared<const std::string>(std::move(bytes));
    }
  }
  tensors_ = tensors;
  return tensors;
}

}  // namespace gradsum
