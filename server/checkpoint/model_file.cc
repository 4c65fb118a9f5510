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

namespace gradsum {
namespace {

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
    return Guard([&] {
      for (const Segment& segment : layout_.SegmentsOf(chunk)) {
        const v1::Dtype dtype = tensors_[segment.tensor].dtype();
        const at::Tensor piece =
            WrapFloats(absl::MakeSpan(values_).subspan(segment.offset_in_extent, segment.size))
                .to(ToScalarType(dtype));
        ThrowIfError(CheckFinite(tensors_[segment.tensor].names(0), piece));
        ThrowIfError(
            writer_.Write(segment.tensor, segment.offset_in_tensor * ElementBytes(dtype),
                          {static_cast<const char*>(piece.const_data_ptr()), piece.nbytes()}));
      }
    });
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
                            int64_t steps) {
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
  GRADSUM_RETURN_IF_ERROR(weights(layout, sink));
  for (int i = 0; i < schema.untrained_size(); ++i) {
    GRADSUM_RETURN_IF_ERROR(writer->Write(sharded + i, 0, *untrained[i]));
  }
  return writer->Finish();
}

absl::Status WriteModelFile(const std::filesystem::path& path, const StoredCheckpoint& stored) {
  GRADSUM_ASSIGN_OR_RETURN(const v1::Partition partition,
                           PartitionEvenly(stored.checkpoint.model().schema(), 1, 1 << 16));
  const auto weights = [&](const Layout& /*layout*/, ChunkSink& sink) {
    return CheckpointStore::ReadChunks(stored, ShardedState::Of(stored.checkpoint.job(), partition),
                                       [&](int64_t chunk, const v1::ChunkState& state) {
                                         const MutableBytes place = sink.PlaceFor(chunk);
                                         std::memcpy(place.data(), state.values().data(),
                                                     place.size());
                                         return sink.Filled(chunk);
                                       });
  };
  return WriteModelFile(path, partition, weights, stored.untrained,
                        stored.checkpoint.position().steps());
}

}  // namespace gradsum
