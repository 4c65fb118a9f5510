#include "python/python_workload.h"

#include <pybind11/stl.h>

#include <tuple>
#include <utility>

#include <torch/csrc/utils/pybind.h>

#include "common/config/consistency.h"
#include "common/tensor/guard.h"
#include "python/adapted.h"

namespace gradsum {
namespace {

const py::object& Open(const LoadedBatch& batch) {
  return *static_cast<const py::object*>(batch.data.get());
}

const char* NameOf(Split split) { return split == Split::kTrain ? "train" : "eval"; }

py::tuple ToPython(const TrainingProgress& progress) {
  return py::make_tuple(progress.steps_done, progress.epochs_done, progress.steps_per_epoch,
                        progress.total_steps, progress.record, progress.is_leader,
                        progress.evaluation_is_next, progress.training_is_done);
}

py::tuple ToPython(const SampleRequest& request) {
  return py::make_tuple(NameOf(request.split), request.indices, request.seeds,
                        ToPython(request.progress));
}

Number ToNumber(const py::handle& number) {
  if (py::isinstance<py::float_>(number) || py::isinstance<py::int_>(number)) {
    return number.cast<double>();
  }
  return number.cast<at::Tensor>();
}

std::map<std::string, Term> ToTerms(const py::dict& terms) {
  std::map<std::string, Term> converted;
  for (const auto& [name, fields] : terms) {
    const auto [form, total, count, weight, floor, eps, min_count] =
        fields.cast<std::tuple<int, py::object, py::object, double, double, double, double>>();
    converted[name.cast<std::string>()] = {static_cast<Term::Form>(form),
                                           ToNumber(total),
                                           ToNumber(count),
                                           weight,
                                           floor,
                                           eps,
                                           min_count};
  }
  return converted;
}

// A value's tensors, whether it is a list, and the rest of its entries.
using GatheredFields = std::tuple<std::vector<at::Tensor>, bool, std::vector<std::string>>;

Gathered ToGathered(const py::handle& values, int64_t samples) {
  Gathered gathered = {samples};
  for (auto& [name, fields] : values.cast<std::map<std::string, GatheredFields>>()) {
    gathered.values[name] = std::make_from_tuple<GatheredValue>(std::move(fields));
  }
  return gathered;
}

py::list AsBytes(const std::vector<std::string>& strings) {
  py::list list;
  for (const std::string& each : strings) list.append(py::bytes(each));
  return list;
}

py::dict ToPython(const Gathered& gathered) {
  py::dict values;
  for (const auto& [name, value] : gathered.values) {
    values[py::str(name)] = py::make_tuple(value.tensors, value.is_list, AsBytes(value.entries));
  }
  return values;
}

v1::StreamNotes ToStreamNotes(const py::handle& given) {
  v1::StreamNotes notes;
  using Digest = std::tuple<std::string, double, double>;
  for (const auto& [shard, fields] : given.attr("digests").cast<std::map<int64_t, Digest>>()) {
    v1::FieldDigest& digest = (*notes.mutable_digests())[shard];
    digest.set_checksum(std::get<0>(fields));
    digest.set_projection(std::get<1>(fields));
    digest.set_norm(std::get<2>(fields));
  }
  using Bookmark = std::tuple<int64_t, int64_t, int64_t, std::string>;
  for (auto& [shard, epoch, offset, data] : given.attr("bookmarks").cast<std::vector<Bookmark>>()) {
    v1::Bookmark& bookmark = *notes.add_bookmarks();
    bookmark.set_shard(shard);
    bookmark.set_epoch(epoch);
    bookmark.set_offset(offset);
    bookmark.set_data(std::move(data));
  }
  notes.set_goes_on(given.attr("goes_on").cast<bool>());
  notes.set_runs_short(given.attr("runs_short").cast<bool>());
  if (const auto size = given.attr("size").cast<std::optional<int64_t>>()) notes.set_size(*size);
  return notes;
}

class PythonData final : public Adapted<DataSource> {
 public:
  using Adapted::Adapted;

  DatasetFacts Describe(Split split) override {
    const auto [size, fingerprint] = Call<std::pair<int64_t, uint64_t>>("describe", NameOf(split));
    return {size, fingerprint, Call<bool>("is_stream", NameOf(split))};
  }
  Fields ReadSample(Split split, int64_t index, uint64_t seed) override {
    return Call<Fields>("read_sample", NameOf(split), index, seed);
  }

  void Prefetch(const std::vector<SampleRequest>& requests) override {
    InPython([&] {
      py::list list;
      py::list batches;
      for (const SampleRequest& request : requests) {
        list.append(ToPython(request));
        batches.append(request.batch);
      }
      adapter_->attr("prefetch")(list, batches);
    });
  }
  bool ReadsTask() override { return Call<bool>("reads_task"); }
  void Fetch(const SampleRequest& request) override {
    InPython([&] { adapter_->attr("fetch")(ToPython(request), request.batch); });
  }
  LoadedBatch Take(const SampleRequest& request) override {
    return InPython([&] {
      const py::object batch =
          adapter_->attr("take")(ToPython(request), request.collate_seed, request.batch);
      const auto samples = batch.attr("size").cast<int64_t>();
      LoadedBatch loaded = {samples > 0 ? ToShared(batch) : nullptr, samples,
                            batch.attr("outline").cast<std::map<std::string, std::string>>()};
      if (!batch.attr("stream").is_none()) loaded.stream = ToStreamNotes(batch.attr("stream"));
      return loaded;
    });
  }
  std::optional<CountsByName> Counts(const LoadedBatch& batch) override {
    return Call<std::optional<CountsByName>>("counts", Open(batch));
  }
  void CheckSeeding(const SampleRequest& request) override {
    InPython([&] { adapter_->attr("check_seeding")(ToPython(request)); });
  }

  bool HasOrder() override { return Call<bool>("has_order"); }
  at::Tensor Order(const TrainingProgress& progress, uint64_t seed) override {
    return Call<at::Tensor>("order", progress.steps_done, progress.epochs_done, seed);
  }
  int64_t OrderSize(const TrainingProgress& progress, uint64_t seed) override {
    return Call<int64_t>("order_size", progress.steps_done, progress.epochs_done, seed);
  }
  void OnReadingPast(const std::function<void()>& callback) override {
    InPython([&] { adapter_->attr("on_reading_past")(py::cpp_function(callback)); });
  }
  int64_t HeadSize(Split split) override { return Call<int64_t>("head_size", NameOf(split)); }
  void AddBookmark(const v1::Bookmark& bookmark) override {
    InPython([&] {
      adapter_->attr("add_bookmark")(bookmark.shard(), bookmark.epoch(), bookmark.offset(),
                                     py::bytes(bookmark.data()));
    });
  }
};

class PythonAttributes final : public Adapted<Attributes> {
 public:
  using Adapted::Adapted;

  void Mark() override { Call<void>("mark"); }
  std::vector<AttributeChange> Changes() override {
    using Fields = std::tuple<std::string, std::string, uint64_t, bool, bool, int>;
    std::vector<AttributeChange> changes;
    for (auto& [name, value, identity, is_plain, was_rebuilt, obstacle] :
         Call<std::vector<Fields>>("changes")) {
      changes.push_back({std::move(name), std::move(value), identity, is_plain, was_rebuilt,
                         static_cast<AttributeChange::Obstacle>(obstacle)});
    }
    return changes;
  }
  void Undo(const std::set<std::string>& except) override { Call<void>("undo", except); }
  void Set(const std::string& name, const std::optional<std::string>& value) override {
    InPython(
        [&] { adapter_->attr("set")(name, value ? py::object(py::bytes(*value)) : py::none()); });
  }
  void Ignore(const std::string& name) override { Call<void>("ignore", name); }
};

class PythonUpdate final : public Adapted<TaskUpdate> {
 public:
  using Adapted::Adapted;

  Traits Configure() override {
    auto [has_optimizers, has_before_update, first_member] =
        Call<std::tuple<bool, bool, std::string>>("configure");
    return {has_optimizers, has_before_update, std::move(first_member)};
  }
  double LearningRate() override { return Call<double>("learning_rate"); }

  void Receive(const std::vector<std::string>& collected,
               const std::map<std::string, double>& numbers) override {
    InPython([&] { adapter_->attr("receive")(AsBytes(collected), numbers); });
  }
  void BeforeUpdate() override { Call<void>("before_update"); }
  void StepOptimizers() override { Call<void>("step_optimizers"); }
  void AfterUpdate() override { Call<void>("after_update"); }
  void AfterEvaluation(const std::string& record) override {
    Call<void>("after_evaluation", record);
  }
  bool TakeStopRequest() override { return Call<bool>("take_stop_request"); }
  std::map<std::string, double> TakeLogged() override {
    return Call<std::map<std::string, double>>("take_logged");
  }

  std::pair<std::vector<at::Tensor>, double> CommonState() override {
    return Call<std::pair<std::vector<at::Tensor>, double>>("common_state");
  }

  TaskState Save() override {
    auto [tree, tensors] = Call<std::pair<std::string, std::vector<at::Tensor>>>("save");
    return {std::move(tree), std::move(tensors)};
  }
  void Load(TaskState state) override { Call<void>("load", state.tree, state.tensors); }
};

class PythonWorkload final : public Adapted<Workload> {
 public:
  explicit PythonWorkload(const py::object& adapter)
      : Adapted(adapter),
        data_(adapter.attr("data")),
        attributes_(adapter.attr("attributes")),
        update_(adapter.attr("update")) {}
  ~PythonWorkload() override {
    Guard([&] { Call<void>("close"); }).IgnoreError();
  }

  DataSource& data() override { return data_; }
  Attributes& attributes() override { return attributes_; }
  TaskUpdate& update() override { return update_; }

  void SetProgress(const TrainingProgress& progress) override {
    InPython([&] { adapter_->attr("set_progress")(ToPython(progress)); });
  }

  std::vector<Entry> State() override {
    const auto tables = Call<std::map<std::string, std::shared_ptr<RemoteTable>>>("tables");
    std::vector<Entry> state;
    for (auto& [name, tensor, is_buffer] :
         Call<std::vector<std::tuple<std::string, at::Tensor, bool>>>("state")) {
      Entry& entry = state.emplace_back(Entry{name, tensor, is_buffer});
      const auto table = tables.find(name);
      if (table == tables.end()) continue;
      entry.remote = table->second;
      entry.is_sparse = !entry.remote;
      if (entry.remote) entry.remote->set_name(name);
    }
    return state;
  }
  uint64_t SourceHash() override { return Call<uint64_t>("source_hash"); }
  std::vector<SourceFile> Sources() override {
    std::vector<SourceFile> sources;
    for (auto& [module, path, text] :
         Call<std::vector<std::tuple<std::string, std::string, std::string>>>("sources")) {
      sources.push_back({std::move(module), std::move(path), std::move(text)});
    }
    return sources;
  }
  void SetMode(Mode mode) override {
    constexpr const char* kNames[] = {"train", "train_without_dropout", "eval"};
    Call<void>("set_mode", kNames[static_cast<int>(mode)]);
  }
  void SetProbing(bool probing) override { Call<void>("set_probing", probing); }
  void Seed(uint64_t seed) override { Call<void>("seed", seed); }
  uint64_t OtherGenerators() override { return Call<uint64_t>("other_generators"); }

  StepResult Step(const LoadedBatch& batch, bool preserve) override {
    return InPython([&] {
      const py::tuple parts = adapter_->attr("step")(Open(batch), preserve);
      return StepResult{ToTerms(parts[0]), ToTerms(parts[1]),
                        parts[2].cast<std::vector<std::string>>(),
                        ToGathered(parts[3], batch.samples), parts[4].cast<std::string>()};
    });
  }
  bool HasBatchLoss() override { return Call<bool>("has_batch_loss"); }
  StepResult BatchLoss(const Gathered& batch) override {
    return InPython([&] {
      const py::tuple parts = adapter_->attr("batch_loss")(ToPython(batch), batch.samples);
      return StepResult{ToTerms(parts[0]), ToTerms(parts[1])};
    });
  }
  bool HasReferenceLoss() override { return Call<bool>("has_reference_loss"); }
  at::Tensor ReferenceLoss(const LoadedBatch& batch) override {
    return Call<std::optional<at::Tensor>>("reference_loss", Open(batch)).value_or(at::Tensor());
  }
  std::string CallSite() override { return Call<std::string>("call_site"); }
  std::string CallPath() override { return Call<std::string>("call_path"); }
  // Through Python, which releases the GIL itself, so that errors keep their tracebacks.
  void Backward(const at::Tensor& loss) override { Call<void>("backward", loss); }

  void OnStateWritten() override { Call<void>("on_state_written"); }

  void SyncBatchNorm(bool enabled) override { Call<void>("sync_batch_norm", enabled); }
  bool CompilesBatchNorm() override { return Call<bool>("compiles_batch_norm"); }

  double LrFactor(int64_t step) override { return Call<double>("lr_factor", step); }
  bool Evaluates() override { return Call<bool>("evaluates"); }
  std::map<std::string, double> Evaluate(const std::vector<std::string>& predictions) override {
    return InPython([&] {
      py::list list;
      // One by one, so that the bytes are never all there a second time.
      const py::object decode = py::module_::import("gradsum._plain_bytes").attr("decode");
      for (const std::string& bytes : predictions) list.append(decode(py::bytes(bytes)));
      return adapter_->attr("evaluate")(list).cast<std::map<std::string, double>>();
    });
  }
  std::string CollectedByEvaluate() override { return Call<std::string>("collected_by_evaluate"); }
  bool CollectsEvaluationBatches() override { return Call<bool>("collects_evaluation_batches"); }

  void Save(const std::filesystem::path& folder, bool has_state) override {
    InPython([&] { adapter_->attr("save")(py::bytes(folder.string()), has_state); });
  }

 private:
  PythonData data_;
  PythonAttributes attributes_;
  PythonUpdate update_;
};

}  // namespace

std::unique_ptr<Workload> MakePythonWorkload(const v1::Job& job, const c10::Device& device,
                                             int loaders) {
  const std::map<std::string, std::string> origins(job.origins().begin(), job.origins().end());
  return InPython([&] {
    return std::make_unique<PythonWorkload>(
        py::module_::import("gradsum._workload")
            .attr("Workload")(
                job.task(), py::bytes(job.folder()), job.args_json(), origins, job.seed(),
                device.str(), loaders,
                py::make_tuple(job.batch_size(), job.drop_last(), job.stream_shards(),
                               job.evaluation().batch_size(), job.group_size(), job.epochs()),
                AllowsUpdateOnDevices(job)));
  });
}

}  // namespace gradsum
