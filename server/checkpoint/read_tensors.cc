#include "server/checkpoint/read_tensors.h"

#include <algorithm>

#include <ATen/ops/from_blob.h>
#include <xxhash.h>

#include "common/base/status.h"
#include "common/layout/layout.h"
#include "common/layout/stored_tensors.h"
#include "common/layout/tensor_spec.h"
#include "common/tensor/dtype.h"
#include "server/checkpoint/checkpoint_files.h"

namespace gradsum {
namespace {

// A parameter that was frozen when the files were written is stored in its own type.
absl::Status ReadFrozen(SafetensorsReader& model, const v1::TensorSpec& parameter,
                        const Segment& segment, char* floats) {
  const int64_t width = ElementBytes(parameter.dtype());
  std::string stored(segment.size * width, '\0');
  GRADSUM_RETURN_IF_ERROR(
      model.Read(parameter, segment.offset_in_tensor * width, absl::MakeSpan(stored)));
  at::from_blob(floats, {segment.size}, at::kFloat)
      .copy_(at::from_blob(stored.data(), {segment.size}, ToScalarType(parameter.dtype())));
  return absl::OkStatus();
}

void ListUnfrozenAsTrained(const v1::Job& job, v1::Schema& schema) {
  for (v1::TensorSpec& spec : std::exchange(*schema.mutable_untrained(), {})) {
    const bool unfrozen = std::ranges::count(job.unfrozen(), spec.names(0)) > 0;
    *(unfrozen ? schema.add_parameters() : schema.add_untrained()) = std::move(spec);
  }
}

absl::StatusOr<v1::ChunkState> ReadChunk(const Layout& layout, int64_t chunk,
                                         const std::vector<v1::TensorSpec>& tensors,
                                         const ShardedState& sharded, CheckpointFiles& files) {
  const std::vector<Segment> segments = layout.SegmentsOf(chunk);
  const std::vector<std::string>& arrays = sharded.ArraysOf(segments.front().tensor);
  const size_t row_bytes = layout.SizeOf(chunk) * sizeof(float);
  v1::ChunkState state;
  state.mutable_values()->resize(row_bytes * (1 + arrays.size()));
  const absl::Span<char> values = absl::MakeSpan(*state.mutable_values());
  for (const Segment& segment : segments) {
    const v1::TensorSpec& parameter = tensors[segment.tensor];
    const int64_t offset = segment.offset_in_tensor * int64_t{sizeof(float)};
    size_t place = segment.offset_in_extent * sizeof(float);
    const size_t bytes = segment.size * sizeof(float);
    if (!files.optimizer.Has(StepCountOf(parameter)) &&
        segment.tensor < std::ssize(sharded.initial_states)) {
      GRADSUM_RETURN_IF_ERROR(
          ReadFrozen(files.With(parameter), parameter, segment, &values[place]));
      for (size_t array = 1; array <= arrays.size(); ++array) {
        at::from_blob(&values[place + array * row_bytes], {segment.size}, at::kFloat)
            .fill_(sharded.initial_states[segment.tensor]);
      }
      state.add_steps(0);
      continue;
    }
    GRADSUM_RETURN_IF_ERROR(
        files.model.Read(WeightsOf(parameter), offset, values.subspan(place, bytes)));
    for (const std::string& array : arrays) {
      place += row_bytes;
      GRADSUM_RETURN_IF_ERROR(
          files.optimizer.Read(ArrayOf(parameter, array), offset, values.subspan(place, bytes)));
    }
    int64_t steps = 0;
    GRADSUM_RETURN_IF_ERROR(files.optimizer.Read(StepCountOf(parameter), 0,
                                                 {reinterpret_cast<char*>(&steps), sizeof steps}));
    state.add_steps(steps);
  }
  return state;
}

}  // namespace

absl::StatusOr<StoredCheckpoint> ReadUntrained(const std::filesystem::path& folder,
                                               Manifest manifest, FrozenFile& frozen) {
  StoredCheckpoint stored{.folder = folder, .frozen = FrozenPath(folder, manifest)};
  stored.checkpoint = std::move(manifest.checkpoint);
  GRADSUM_ASSIGN_OR_RETURN(CheckpointFiles files, CheckpointFiles::Open(stored));
  if (frozen.summary() != manifest.frozen) {
    frozen = manifest.frozen ? FrozenFile(*manifest.frozen) : FrozenFile();
  }
  v1::Description& model = *stored.checkpoint.mutable_model();
  ListUnfrozenAsTrained(stored.checkpoint.job(), *model.mutable_schema());
  model.clear_untrained_hashes();
  for (const v1::TensorSpec& spec : model.schema().untrained()) {
    const bool is_frozen = !files.model.Has(spec);
    std::shared_ptr<const std::string> bytes = is_frozen ? frozen.Find(spec) : nullptr;
    if (!bytes) {
      std::string read(ByteCount(spec), '\0');
      GRADSUM_RETURN_IF_ERROR(files.With(spec).Read(spec, 0, absl::MakeSpan(read)));
      bytes = std::make_shared<const std::string>(std::move(read));
    }
    if (is_frozen) frozen.Remember(spec, bytes);
    model.add_untrained_hashes(XXH3_64bits(bytes->data(), bytes->size()));
    stored.untrained.push_back(std::move(bytes));
  }
  return stored;
}

absl::Status CheckpointStore::ReadChunks(const StoredCheckpoint& stored,
                                         const ShardedState& sharded, const ChunkTarget& target) {
  GRADSUM_ASSIGN_OR_RETURN(const Layout layout, Layout::Create(sharded.partition));
  if (const int count = stored.checkpoint.model().schema().parameters_size();
      count != layout.tensors()) {
    return absl::FailedPreconditionError(absl::StrCat(
        stored.folder.string(), " has ", count, " trained parameters, not ", layout.tensors()));
  }
  GRADSUM_ASSIGN_OR_RETURN(CheckpointFiles files, CheckpointFiles::Open(stored));
  const std::vector<v1::TensorSpec> tensors = ShardedTensors(sharded.partition.schema());
  for (int64_t chunk = layout.first_stored_part(); chunk < layout.parts(); ++chunk) {
    GRADSUM_ASSIGN_OR_RETURN(v1::ChunkState state,
                             ReadChunk(layout, chunk, tensors, sharded, files));
    GRADSUM_RETURN_IF_ERROR(target(chunk, std::move(state)));
  }
  return absl::OkStatus();
}

}  // namespace gradsum
