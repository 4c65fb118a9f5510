#include "server/checkpoint/write_tensors.h"

#include <algorithm>
#include <map>

#include <ATen/ops/from_blob.h>

#include "common/base/durable_file.h"
#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/layout/layout.h"
#include "common/layout/stored_tensors.h"
#include "server/checkpoint/checkpoint_folders.h"
#include "server/checkpoint/finite_weights.h"
#include "server/checkpoint/safetensors_writer.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

// A safetensors file whose tensors lie in the order of their names.
class SortedFile {
 public:
  absl::Status Create(const fs::path& path, std::vector<v1::TensorSpec> specs,
                      const FileNotes& notes = {}) {
    std::ranges::sort(specs, {}, [](const v1::TensorSpec& spec) { return spec.names(0); });
    for (int i = 0; i < std::ssize(specs); ++i) places_[specs[i].names(0)] = i;
    GRADSUM_ASSIGN_OR_RETURN(writer_, SafetensorsWriter::Create(path, specs, notes));
    return absl::OkStatus();
  }

  absl::Status Write(const v1::TensorSpec& spec, int64_t offset, absl::string_view bytes) {
    return writer_->Write(places_.at(spec.names(0)), offset, bytes);
  }

  absl::Status Finish() { return writer_->Finish(); }

 private:
  std::map<std::string, int> places_;
  std::unique_ptr<SafetensorsWriter> writer_;
};

// One trained parameter's tensors in the two files.
struct Parameter {
  v1::TensorSpec weights;
  std::vector<v1::TensorSpec> arrays;
  // Stays 0 for a parameter with no elements, which no chunk holds.
  int64_t steps = 0;
};

absl::Status WriteChunk(const Layout& layout, int64_t chunk, const v1::ChunkState& state,
                        std::vector<Parameter>& parameters, SortedFile& model,
                        SortedFile& optimizer) {
  const std::vector<Segment> segments = layout.SegmentsOf(chunk);
  const int64_t arrays = std::ssize(parameters[segments.front().tensor].arrays);
  const size_t row_bytes = layout.SizeOf(chunk) * sizeof(float);
  const absl::string_view values = state.values();
  if (values.size() != row_bytes * (1 + arrays) || state.steps_size() != std::ssize(segments)) {
    return absl::DataLossError(absl::StrCat("chunk ", chunk, " came with the wrong size"));
  }
  for (int i = 0; i < state.steps_size(); ++i) {
    const Segment& segment = segments[i];
    Parameter& parameter = parameters[segment.tensor];
    const std::string& name = parameter.weights.names(0);
    if (segment.offset_in_tensor == 0) parameter.steps = state.steps(i);
    if (parameter.steps != state.steps(i)) {
      return absl::DataLossError(
          absl::StrCat("the chunks of \"", name, "\" have different step counts"));
    }
    const auto row = [&](int64_t index) {
      return values.substr(index * row_bytes + segment.offset_in_extent * sizeof(float),
                           segment.size * sizeof(float));
    };
    const int64_t offset = segment.offset_in_tensor * int64_t{sizeof(float)};
    GRADSUM_RETURN_IF_ERROR(CheckFinite(
        name, at::from_blob(const_cast<char*>(row(0).data()), {segment.size}, at::kFloat)));
    GRADSUM_RETURN_IF_ERROR(model.Write(parameter.weights, offset, row(0)));
    for (int64_t array = 0; array < arrays; ++array) {
      GRADSUM_RETURN_IF_ERROR(optimizer.Write(parameter.arrays[array], offset, row(1 + array)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteTensors(const fs::path& folder, const v1::Schema& schema,
                          const UntrainedBytes& untrained, const FrozenFile& frozen,
                          const ShardedState& sharded, const CheckpointStore::ChunkSource& source) {
  GRADSUM_ASSIGN_OR_RETURN(const Layout layout, Layout::Create(sharded.partition));
  GRADSUM_RETURN_IF_ERROR(CheckFinite(schema, untrained));

  std::vector<Parameter> parameters;
  std::vector<v1::TensorSpec> in_model;
  std::vector<v1::TensorSpec> in_optimizer;
  for (const v1::TensorSpec& spec : ShardedTensors(sharded.partition.schema())) {
    Parameter parameter = {.weights = WeightsOf(spec)};
    for (const std::string& array : sharded.ArraysOf(static_cast<int>(parameters.size()))) {
      parameter.arrays.push_back(ArrayOf(spec, array));
      in_optimizer.push_back(parameter.arrays.back());
    }
    in_model.push_back(parameter.weights);
    in_optimizer.push_back(StepCountOf(spec));
    parameters.push_back(std::move(parameter));
  }
  std::vector<int> not_frozen;
  for (int i = 0; i < schema.untrained_size(); ++i) {
    if (frozen.Find(schema.untrained(i)) == untrained[i]) continue;
    not_frozen.push_back(i);
    in_model.push_back(schema.untrained(i));
  }

  GRADSUM_RETURN_IF_ERROR(CheckRoom(folder, StoredBytes(in_model) + StoredBytes(in_optimizer)));
  FileNotes notes = {{kChecksumNote, ""}};
  if (frozen.summary()) notes[kFrozenNote] = FrozenFile::NameOf(*frozen.summary());
  SortedFile model;
  SortedFile optimizer;
  GRADSUM_RETURN_IF_ERROR(model.Create(folder / kModelFile, std::move(in_model), notes));
  GRADSUM_RETURN_IF_ERROR(optimizer.Create(folder / kOptimizerFile, std::move(in_optimizer)));

  for (int64_t chunk = 0; chunk < layout.parts(); ++chunk) {
    if (chunk == layout.parts() / 2) FaultPoint("checkpoint_tensors");
    GRADSUM_ASSIGN_OR_RETURN(const v1::ChunkState state, source(chunk));
    GRADSUM_RETURN_IF_ERROR(WriteChunk(layout, chunk, state, parameters, model, optimizer));
  }
  for (const Parameter& parameter : parameters) {
    GRADSUM_RETURN_IF_ERROR(
        optimizer.Write(StepCountOf(parameter.weights), 0,
                        {reinterpret_cast<const char*>(&parameter.steps), sizeof parameter.steps}));
  }
  for (const int i : not_frozen) {
    GRADSUM_RETURN_IF_ERROR(model.Write(schema.untrained(i), 0, *untrained[i]));
  }
  GRADSUM_RETURN_IF_ERROR(model.Finish());
  return optimizer.Finish();
}

}  // namespace gradsum
