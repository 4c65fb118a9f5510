#include "server/checkpoint/model_file.h"

#include <cstring>
#include <vector>

#include "common/base/durable_file.h"
#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/layout/stored_tensors.h"
#include "common/layout/tensor_spec.h"
#include "common/tensor/dtype.h"
#include "common/tensor/guard.h"
#include "common/tensor/wrap.h"
#include "server/checkpoint/finite_weights.h"
#include "server/checkpoint/safetensors_writer.h"
#include "server/checkpoint/snapshot_reading.h"
#include "server/checkpoint/stored_snapshot.h"
#include "server/checkpoint/untrained_cache.h"

namespace gradsum {
namespace {

// Stores `values` from element `first` on, in the type of `spec`, which is the writer's `tensor`.
absl::Status WriteConverted(SafetensorsWriter& writer, int tensor, const v1::TensorSpec& spec,
                            int64_t first, const at::Tensor& values) {
  return Guard([&] {
    const at::Tensor piece = values.to(ToScalarType(spec.dtype()));
    GRADSUM_RETURN_IF_ERROR(CheckFinite(spec.names(0), piece));
    return writer.Write(tensor, first * ElementBytes(spec.dtype()),
                        {static_cast<const char*>(piece.const_data_ptr()), piece.nbytes()});
  });
}

absl::Status WriteParameters(SnapshotSource& snapshot, const v1::Schema& schema,
                             SafetensorsWriter& writer) {
  GRADSUM_ASSIGN_OR_RETURN(const SnapshotContents contents,
                           CheckSnapshotHeader(schema, snapshot.header()));
  for (const SnapshotContents::Parameter& parameter : contents.parameters) {
    const v1::Dtype dtype = parameter.spec->dtype();
    const auto write = [&](int64_t offset, absl::string_view bytes) {
      return WriteConverted(writer, parameter.index, schema.parameters(parameter.index),
                            offset / ElementBytes(dtype), WrapValues(bytes, dtype));
    };
    GRADSUM_RETURN_IF_ERROR(ReadInPieces(snapshot, *parameter.spec, write));
  }
  return absl::OkStatus();
}

class FileSink final : public ChunkSink {
 public:
  FileSink(const std::vector<v1::TensorSpec>& tensors, const Layout& layout,
           SafetensorsWriter& writer)
      : tensors_(tensors), layout_(layout), writer_(writer) {}

  MutableBytes PlaceFor(int64_t chunk) override {
    values_.resize(layout_.SizeOf(chunk));
    return MutableBytesOf(absl::MakeSpan(values_));
  }

  absl::Status Filled(int64_t chunk) override {
    for (const Segment& segment : layout_.SegmentsOf(chunk)) {
      GRADSUM_RETURN_IF_ERROR(WriteConverted(
          writer_, segment.tensor, tensors_[segment.tensor], segment.offset_in_tensor,
          WrapFloats(absl::MakeSpan(values_).subspan(segment.offset_in_extent, segment.size))));
    }
    return absl::OkStatus();
  }

 private:
  const std::vector<v1::TensorSpec>& tensors_;
  const Layout& layout_;
  SafetensorsWriter& writer_;
  std::vector<float> values_;
};

}  // namespace

absl::Status WriteModelFile(const std::filesystem::path& path, const v1::Partition& partition,
                            const WeightSource& weights, const UntrainedBytes& untrained,
                            int64_t steps, SnapshotSource* snapshot) {
  GRADSUM_ASSIGN_OR_RETURN(const Layout layout, Layout::Create(partition));
  const v1::Schema& schema = partition.schema();
  GRADSUM_RETURN_IF_ERROR(CheckFinite(schema, untrained));
  std::vector<v1::TensorSpec> tensors = ShardedTensors(schema);
  const auto sharded = static_cast<int>(tensors.size());
  tensors.insert(tensors.end(), schema.untrained().begin(), schema.untrained().end());
  GRADSUM_RETURN_IF_ERROR(WithContext(CheckRoom(path.parent_path(), StoredBytes(tensors)),
                                      "cannot write ", path.string()));
  const FileNotes notes = {{kChecksumNote, ""}, {kStepsNote, std::to_string(steps)}};
  GRADSUM_ASSIGN_OR_RETURN(const auto writer, SafetensorsWriter::Create(path, tensors, notes));

  FileSink sink(tensors, layout, *writer);
  FaultPoint("save_model");
  if (snapshot != nullptr) GRADSUM_RETURN_IF_ERROR(WriteParameters(*snapshot, schema, *writer));
  GRADSUM_RETURN_IF_ERROR(weights(layout, sink));
  for (int i = 0; i < schema.untrained_size(); ++i) {
    GRADSUM_RETURN_IF_ERROR(writer->Write(sharded + i, 0, *untrained[i]));
  }
  return writer->Finish();
}

absl::Status WriteModelFile(const std::filesystem::path& path, const StoredCheckpoint& stored) {
  const v1::Description& model = stored.checkpoint.model();
  GRADSUM_ASSIGN_OR_RETURN(v1::Partition partition, PartitionEvenly(model.schema(), 1, 1 << 16));
  // Chunks hold only floats, so the parameters come as a snapshot.
  partition.set_sums_only(true);
  GRADSUM_ASSIGN_OR_RETURN(const auto snapshot,
                           OpenStoredSnapshot(stored, model.untrained_hashes()));
  GRADSUM_ASSIGN_OR_RETURN(const UntrainedBytes untrained,
                           UntrainedCache(stored.untrained).Read(model.schema(), *snapshot));
  const auto weights = [&](const Layout& /*layout*/, ChunkSink& sink) {
    return CheckpointStore::ReadChunks(stored, ShardedState::Of(stored.checkpoint.job(), partition),
                                       [&](int64_t chunk, const v1::ChunkState& state) {
                                         const MutableBytes place = sink.PlaceFor(chunk);
                                         std::memcpy(place.data(), state.values().data(),
                                                     place.size());
                                         return sink.Filled(chunk);
                                       });
  };
  return WriteModelFile(path, partition, weights, untrained, stored.checkpoint.position().steps(),
                        snapshot.get());
}

}  // namespace gradsum
