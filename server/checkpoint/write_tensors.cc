#include "server/checkpoint/write_tensors.h"

#include <algorithm>
#include <map>
#include <numeric>

#include <ATen/ops/from_blob.h>

#include "common/base/durable_file.h"
#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/layout/layout.h"
#include "common/layout/tensor_spec.h"
#include "server/checkpoint/checkpoint_folders.h"
#include "server/checkpoint/finite_weights.h"
#include "server/checkpoint/safetensors_writer.h"
#include "server/checkpoint/stored_tensors.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;

// A safetensors file whose tensors lie in the order of their names, however they were added.
class SortedFile {
 public:
  // Returns the number by which Write knows the tensor.
  int Add(v1::TensorSpec spec) {
    specs_.push_back(std::move(spec));
    return static_cast<int>(specs_.size()) - 1;
  }

  int64_t Bytes() const {
    int64_t bytes = 0;
    for (const v1::TensorSpec& spec : specs_) bytes += ByteCount(spec) * spec.names_size();
    return bytes;
  }

  absl::Status Create(const fs::path& path, const FileNotes& notes = {}) {
    std::vector<int> order(specs_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int i) -> const std::string& { return specs_[i].names(0); });
    std::vector<v1::TensorSpec> sorted;
    places_.resize(order.size());
    for (const int i : order) {
      places_[i] = static_cast<int>(sorted.size());
      sorted.push_back(specs_[i]);
    }
    GRADSUM_ASSIGN_OR_RETURN(writer_, SafetensorsWriter::Create(path, sorted, notes));
    return absl::OkStatus();
  }

  absl::Status Write(int tensor, int64_t offset, absl::string_view bytes) {
    return writer_->Write(places_[tensor], offset, bytes);
  }

  absl::Status Finish() { return writer_->Finish(); }

 private:
  std::vector<v1::TensorSpec> specs_;
  std::vector<int> places_;
  std::unique_ptr<SafetensorsWriter> writer_;
};

// Where one parameter goes.
struct Parameter {
  std::string name;
  int weights = 0;
  std::vector<int> arrays;
  int step_count = 0;
  // Stays 0 for a parameter with no elements, which no chunk holds.
  int64_t steps = 0;
};

struct Files {
  SortedFile model;
  SortedFile optimizer;
  std::vector<Parameter> parameters;
  // By their place in Schema.untrained.
  std::map<int, int> untrained;
};

Files PlanFiles(const v1::Schema& schema, const UntrainedBytes& untrained, const FrozenFile& frozen,
                const ShardedState& sharded) {
  Files files;
  for (const v1::TensorSpec& spec : ShardedTensors(sharded.partition.schema())) {
    const auto tensor = static_cast<int>(files.parameters.size());
    Parameter& parameter = files.parameters.emplace_back();
    parameter.name = spec.names(0);
    parameter.weights = files.model.Add(WeightsOf(spec));
    for (const std::string& array : sharded.ArraysOf(tensor)) {
      parameter.arrays.push_back(files.optimizer.Add(ArrayOf(spec, array)));
    }
    parameter.step_count = files.optimizer.Add(StepCountOf(spec));
  }
  for (int i = 0; i < schema.untrained_size(); ++i) {
    if (frozen.Find(schema.untrained(i)) != untrained[i])
      files.untrained[i] = files.model.Add(schema.untrained(i));
  }
  return files;
}

absl::Status WriteChunk(const Layout& layout, int64_t chunk, const v1::ChunkState& state,
                        Files& files) {
  const std::vector<Segment> segments = layout.SegmentsOf(chunk);
  const int64_t arrays = std::ssize(files.parameters[segments.front().tensor].arrays);
  const size_t row_bytes = layout.SizeOf(chunk) * sizeof(float);
  const absl::string_view values = state.values();
  if (values.size() != row_bytes * (1 + arrays) || state.steps_size() != std::ssize(segments)) {
    return absl::DataLossError(absl::StrCat("chunk ", chunk, " came with the wrong size"));
  }
  for (int i = 0; i < state.steps_size(); ++i) {
    const Segment& segment = segments[i];
    Parameter& parameter = files.parameters[segment.tensor];
    if (segment.offset_in_tensor == 0) parameter.steps = state.steps(i);
    if (parameter.steps != state.steps(i)) {
      return absl::DataLossError(
          absl::StrCat("the chunks of \"", parameter.name, "\" have different step counts"));
    }
    const auto row = [&](int64_t index) {
      return values.substr(index * row_bytes + segment.offset_in_extent * sizeof(float),
                           segment.size * sizeof(float));
    };
    const int64_t offset = segment.offset_in_tensor * int64_t{sizeof(float)};
    GRADSUM_RETURN_IF_ERROR(
        CheckFinite(parameter.name,
                    at::from_blob(const_cast<char*>(row(0).data()), {segment.size}, at::kFloat)));
    GRADSUM_RETURN_IF_ERROR(files.model.Write(parameter.weights, offset, row(0)));
    for (int64_t array = 0; array < arrays; ++array) {
      GRADSUM_RETURN_IF_ERROR(
          files.optimizer.Write(parameter.arrays[array], offset, row(1 + array)));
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
  Files files = PlanFiles(schema, untrained, frozen, sharded);
  GRADSUM_RETURN_IF_ERROR(CheckRoom(folder, files.model.Bytes() + files.optimizer.Bytes()));
  FileNotes notes = {{kChecksumNote, ""}};
  if (frozen.summary()) notes[kFrozenNote] = FrozenFile::NameOf(*frozen.summary());
  GRADSUM_RETURN_IF_ERROR(files.model.Create(folder / kModelFile, notes));
  GRADSUM_RETURN_IF_ERROR(files.optimizer.Create(folder / kOptimizerFile));

  for (int64_t chunk = 0; chunk < layout.parts(); ++chunk) {
    if (chunk == layout.parts() / 2) FaultPoint("checkpoint_tensors");
    GRADSUM_ASSIGN_OR_RETURN(const v1::ChunkState state, source(chunk));
    GRADSUM_RETURN_IF_ERROR(WriteChunk(layout, chunk, state, files));
  }
  for (const Parameter& parameter : files.parameters) {
    GRADSUM_RETURN_IF_ERROR(files.optimizer.Write(
        parameter.step_count, 0,
        {reinterpret_cast<const char*>(&parameter.steps), sizeof parameter.steps}));
  }
  for (const auto& [i, tensor] : files.untrained) {
    GRADSUM_RETURN_IF_ERROR(files.model.Write(tensor, 0, *untrained[i]));
  }
  GRADSUM_RETURN_IF_ERROR(files.model.Finish());
  return files.optimizer.Finish();
}

}  // namespace gradsum
