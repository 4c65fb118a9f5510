#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "common/base/input_error.h"
#include "gradsum/v1/step.pb.h"
#include "worker/task/data.h"
#include "worker/task/progress.h"
#include "worker/task/remote_table.h"
#include "worker/task/step_result.h"
#include "worker/task/task_update.h"

namespace gradsum {

using CountsByName = std::map<std::string, double>;

// The samples of one call of a task's step.
struct SampleRequest {
  Split split = Split::kTrain;
  std::vector<int64_t> indices;
  // A seed for each index.
  std::vector<uint64_t> seeds;
  // If unset, collate's seed follows from the first sample's seed.
  std::optional<uint64_t> collate_seed;
  // What the data set, collate and counts see: the step that these samples are for.
  TrainingProgress progress;
  // Set to read on in a stream: the positions of the batch that `indices` are positions in. Other
  // requests to a stream are for samples that were read just before, or else for its first samples.
  std::optional<std::pair<int64_t, int64_t>> batch;

  bool operator==(const SampleRequest&) const = default;
};

struct LoadedBatch {
  // On the CPU. Only the Workload that made it can read it. Null if no sample could be read.
  std::shared_ptr<const void> data;
  // Not counting unreadable samples.
  int64_t samples = 0;
  // As in v1::SampleOutline. Empty if the task has its own way to collate.
  std::map<std::string, std::string> outline;
  // Set where a training stream was read. Positions past its end count as unreadable samples.
  std::optional<v1::StreamNotes> stream;
};

// A task's data sets and its way to make batches of them. Methods throw.
class DataSource {
 public:
  struct DatasetFacts {
    // As in v1::DatasetSpec.
    int64_t size = 0;
    uint64_t fingerprint = 0;
    bool is_stream = false;
  };
  // A sample's values as CPU tensors, each with its field's name. Names may repeat.
  using Fields = std::vector<std::pair<std::string, at::Tensor>>;

  virtual ~DataSource() = default;

  // Size 0 if there is no such split.
  virtual DatasetFacts Describe(Split split) = 0;
  // May reseed the CPU's random generators.
  virtual Fields ReadSample(Split split, int64_t index, uint64_t seed) = 0;

  // Names the requests that Take is likely to get next, in order, in place of any named before.
  virtual void Prefetch(const std::vector<SampleRequest>& requests) = 0;
  // Reads the samples now, so that in the next Take of them only collate draws random numbers.
  virtual void Fetch(const SampleRequest& /*request*/) {}
  // May reseed the CPU's random generators. An error from a sample names its index.
  virtual LoadedBatch Take(const SampleRequest& request) = 0;
  virtual std::optional<CountsByName> Counts(const LoadedBatch& batch) = 0;
  // False if making a batch runs none of the task's code in this process, so that no change to the
  // task can change a batch.
  virtual bool ReadsTask() { return true; }
  // Throws if these samples, or their batch, depend on a generator that Take doesn't seed.
  virtual void CheckSeeding(const SampleRequest& /*request*/) {}

  // The rest is for a task that has an order of its own, or a stream.
  virtual bool HasOrder() { return false; }
  // The training set's indices for the epoch that follows `progress`, as int64. It reseeds the
  // CPU's random generators, and so does OrderSize, which may be quicker.
  virtual at::Tensor Order(const TrainingProgress& /*progress*/, uint64_t /*seed*/) { return {}; }
  virtual int64_t OrderSize(const TrainingProgress& /*progress*/, uint64_t /*seed*/) { return 0; }
  // How many of a stream's first samples can be had at any time.
  virtual int64_t HeadSize(Split /*split*/) { return 0; }
  virtual void AddBookmark(const v1::Bookmark& /*bookmark*/) {}
  // Take calls back every so often while it reads past a stream's samples, which may take hours.
  virtual void OnReadingPast(const std::function<void()>& /*callback*/) {}
};

// The state of a model and its task that is outside the state_dict. Changes count from the last
// Mark. The base class is that of a C++ task, in which such state can't be seen.
class Attributes {
 public:
  virtual ~Attributes() = default;

  virtual void Mark() {}
  // Also brings the tensors that Workload::State gave up to date, where the model has replaced one.
  virtual std::vector<AttributeChange> Changes() { return {}; }
  virtual void Undo(const std::set<std::string>& /*except*/) {}
  // With no value, restores what the attribute was before the first Set.
  virtual void Set(const std::string& /*name*/, const std::optional<std::string>& /*value*/) {}
  // From now on the attribute's changes are neither listed nor undone.
  virtual void Ignore(const std::string& /*name*/) {}
};

// A task, in C++ or Python, with its model on a device: all that the step loop knows of it.
// Methods throw, and are called from one thread.
class Workload {
 public:
  struct Entry {
    std::string name;
    at::Tensor tensor;
    bool is_buffer = false;
    // Every module that owns the tensor is an embedding with sparse gradients.
    bool is_sparse = false;
    // Set if `tensor` is the stand-in of this table.
    std::shared_ptr<RemoteTable> remote;
  };
  // As in v1::Source, with the text that was loaded.
  struct SourceFile {
    std::string module;
    std::string path;
    std::string text;
  };
  // In both training modes the model trains, apart from submodules that the task froze in eval
  // mode.
  enum class Mode : uint8_t { kTrain, kTrainWithoutDropout, kEval };

  virtual ~Workload() = default;

  virtual DataSource& data() = 0;
  virtual Attributes& attributes() = 0;
  virtual TaskUpdate& update() = 0;

  // What the task's methods see from now on, apart from those that load a request's samples.
  virtual void SetProgress(const TrainingProgress& progress) = 0;

  // The model's state_dict. A tied tensor appears under each of its names.
  virtual std::vector<Entry> State() = 0;
  // A hash of the task's source, or 0.
  virtual uint64_t SourceHash() { return 0; }
  virtual std::vector<SourceFile> Sources() { return {}; }

  virtual void SetMode(Mode mode) = 0;
  // Says whether the next calls only try the task out, on other batch sizes than training has.
  virtual void SetProbing(bool /*probing*/) {}
  // Seeds every random generator that the task may draw from.
  virtual void Seed(uint64_t seed) = 0;
  // A hash of the state of the random generators that are not LibTorch's.
  virtual uint64_t OtherGenerators() { return 0; }
  // With `preserve`, the task gets a copy of the batch, which can then be used again.
  virtual StepResult Step(const LoadedBatch& batch, bool preserve) = 0;
  // True if the task is known to have a whole-batch loss.
  virtual bool HasBatchLoss() { return false; }
  // The losses and metrics of the whole-batch loss.
  virtual StepResult BatchLoss(const Gathered& batch) = 0;
  // False if the task is known to have no reference loss.
  virtual bool HasReferenceLoss() { return true; }
  // The task's reference loss on a copy of the batch. Undefined if it has none.
  virtual at::Tensor ReferenceLoss(const LoadedBatch& batch) = 0;
  // The place in the task's code that is calling an operator, the same on any device, or "".
  virtual std::string CallSite() { return ""; }
  // The calls that led to that place, and the turns of their loops where they have names, or "".
  virtual std::string CallPath() { return ""; }
  // Adds to the parameters' gradients. `loss` has one element.
  virtual void Backward(const at::Tensor& loss) = 0;

  // Call it after writing to the tensors that State gave.
  virtual void OnStateWritten() {}

  // Says whether BatchNorm will see other devices' samples too, so that one local sample is enough.
  virtual void SyncBatchNorm(bool enabled) = 0;
  // Whether a BatchNorm was seen in compiled code. The model then runs eagerly under SyncBatchNorm.
  virtual bool CompilesBatchNorm() { return false; }
  // For a layer that SyncBatchNorm holds in eval mode: counts a batch, and gives the momentum
  // with which to treat the call as training. Any thread may call it.
  virtual std::optional<double> ClaimBatchNorm(const at::Tensor& /*running_mean*/) {
    return std::nullopt;
  }

  virtual double LrFactor(int64_t step) = 0;
  // Whether each evaluation sample is known to have a prediction (empty for an unreadable sample).
  virtual bool Evaluates() { return false; }
  // The metrics of the whole evaluation set's predictions, in its order.
  virtual std::map<std::string, double> Evaluate(const std::vector<std::string>& predictions) = 0;
  // Bytes for TaskUpdate::Receive, with what the last Evaluate left for the other devices, or none.
  virtual std::string CollectedByEvaluate() { return ""; }
  // Whether a call in evaluation has collected values that depend on where its batch ends.
  virtual bool CollectsEvaluationBatches() { return false; }

  // Writes the model into an empty folder, in the task's own format. `has_state` says whether the
  // task's state was restored as well as the model's.
  virtual void Save(const std::filesystem::path& /*folder*/, bool /*has_state*/) {
    throw InputError("only a Python task has a save method; export to a file without --with-task");
  }
};

}  // namespace gradsum
