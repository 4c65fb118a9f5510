#include "server/checkpoint/write_tensors.h"

#include <algorithm>
#include <map>
#include <set>

#include "common/base/durable_file.h"
#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/layout/layout.h"
#include "common/layout/stored_tensors.h"
#include "server/checkpoint/checkpoint_folders.h"
#include "server/checkpoint/finite_weights.h"
#include "server/checkpoint/safetensors_writer.h"
#include "server/checkpoint/snapshot_reading.h"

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
    GRADSUM_RETURN_IF_ERROR(CheckFinite(name, WrapValues(row(0), v1::DTYPE_F32)));
    GRADSUM_RETURN_IF_ERROR(model.Write(parameter.weights, offset, row(0)));
    for (int64_t array = 0; array < arrays; ++array) {
      GRADSUM_RETURN_IF_ERROR(optimizer.Write(parameter.arrays[array], offset, row(1 + array)));
    }
  }
  return absl::OkStatus();
}

// A checkpoint that lacked a part of the optimizer's state would resume with that part reset.
absl::StatusOr<SnapshotContents> CheckIsWhole(const v1::SnapshotHeader& header,
                                              const ShardedState& sharded) {
  const v1::Schema& schema = sharded.partition.schema();
  GRADSUM_ASSIGN_OR_RETURN(SnapshotContents contents, CheckSnapshotHeader(schema, header));
  std::set<std::string> names;
  for (const v1::TensorSpec& spec : header.optimizer()) names.insert(spec.names(0));
  const auto has = [&](const v1::TensorSpec& spec) { return names.contains(spec.names(0)); };
  for (const SnapshotContents::Parameter& parameter : contents.parameters) {
    const v1::TensorSpec& spec = *parameter.spec;
    const auto has_array = [&](const std::string& array) { return has(ArrayOf(spec, array)); };
    if (spec.dtype() != WeightsOf(spec).dtype() ||
        (!sharded.has_own_optimizer && !has(StepCountOf(spec))) ||
        !std::ranges::all_of(sharded.array_names, has_array)) {
      return absl::DataLossError(
          absl::StrCat("the snapshot lacks the exact weights or the optimizer's state of \"",
                       spec.names(0), "\""));
    }
  }
  return contents;
}

absl::Status WriteSnapshot(SnapshotSource& snapshot, const SnapshotContents& contents,
                           SortedFile& model, SortedFile& optimizer) {
  for (const SnapshotContents::Parameter& parameter : contents.parameters) {
    const v1::TensorSpec& spec = *parameter.spec;
    const auto write = [&](int64_t offset, absl::string_view bytes) {
      GRADSUM_RETURN_IF_ERROR(CheckFinite(spec.names(0), WrapValues(bytes, spec.dtype())));
      return model.Write(spec, offset, bytes);
    };
    GRADSUM_RETURN_IF_ERROR(ReadInPieces(snapshot, spec, write));
  }
  FaultPoint("checkpoint_tensors");
  for (const v1::TensorSpec& spec : snapshot.header().optimizer()) {
    const auto write = [&](int64_t offset, absl::string_view bytes) {
      return optimizer.Write(spec, offset, bytes);
    };
    GRADSUM_RETURN_IF_ERROR(ReadInPieces(snapshot, spec, write));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteTensors(const fs::path& folder, const v1::Schema& schema,
                          const UntrainedBytes& untrained, const FrozenFile& frozen,
                          const ShardedState& sharded, const CheckpointStore::ChunkSource& source,
                          SnapshotSource* snapshot) {
  GRADSUM_ASSIGN_OR_RETURN(const Layout layout, Layout::Create(sharded.partition));
  GRADSUM_RETURN_IF_ERROR(CheckFinite(schema, untrained));

  std::vector<v1::TensorSpec> in_model;
  std::vector<v1::TensorSpec> in_optimizer;
  SnapshotContents contents;
  if (snapshot != nullptr) {
    const v1::SnapshotHeader& header = snapshot->header();
    GRADSUM_ASSIGN_OR_RETURN(contents, CheckIsWhole(header, sharded));
    in_optimizer.assign(header.optimizer().begin(), header.optimizer().end());
  } else if (layout.first_stored_part() > 0) {
    return absl::InternalError("the parameters are on the devices, and there is no snapshot");
  }
  // From these indices on, ShardedTensors and the layout's parts come from `source`.
  const int first_tensor = snapshot != nullptr ? layout.tensors() : 0;
  const int64_t first_part = snapshot != nullptr ? layout.chunks() : 0;

  std::vector<Parameter> parameters;
  for (const v1::TensorSpec& spec : ShardedTensors(sharded.partition.schema())) {
    const auto tensor = static_cast<int>(parameters.size());
    Parameter& parameter = parameters.emplace_back(Parameter{.weights = WeightsOf(spec)});
    in_model.push_back(parameter.weights);
    if (tensor < first_tensor) continue;
    for (const std::string& array : sharded.ArraysOf(tensor)) {
      parameter.arrays.push_back(ArrayOf(spec, array));
      in_optimizer.push_back(parameter.arrays.back());
    }
    in_optimizer.push_back(StepCountOf(spec));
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

  // The snapshot goes first, since its worker waits.
  if (snapshot != nullptr) {
    GRADSUM_RETURN_IF_ERROR(WriteSnapshot(*snapshot, contents, model, optimizer));
  }
  for (int64_t chunk = first_part; chunk < layout.parts(); ++chunk) {
    if (snapshot == nullptr && chunk == layout.parts() / 2) FaultPoint("checkpoint_tensors");
    GRADSUM_ASSIGN_OR_RETURN(const v1::ChunkState state, source(chunk));
    GRADSUM_RETURN_IF_ERROR(WriteChunk(layout, chunk, state, parameters, model, optimizer));
  }
  for (const Parameter& parameter : absl::MakeSpan(parameters).subspan(first_tensor)) {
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
