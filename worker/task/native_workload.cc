#include "worker/task/native_workload.h"

#include <utility>

#include <ATen/ops/from_blob.h>
#include <absl/strings/str_cat.h>

#include "common/layout/tensor_spec.h"
#include "common/tensor/dtype.h"
#include "worker/task/generators.h"
#include "worker/task/native_loader.h"
#include "worker/task/native_model.h"
#include "worker/task/native_progress.h"
#include "worker/task/native_update.h"

namespace gradsum {
namespace {

std::string Encode(const Sample& prediction) {
  v1::NamedTensors encoded;
  for (const auto& [name, value] : prediction) {
    const at::Tensor tensor = value.detach().cpu().contiguous();
    v1::TensorSpec& spec = *encoded.add_specs();
    spec.add_names(name);
    spec.mutable_shape()->Assign(tensor.sizes().begin(), tensor.sizes().end());
    spec.set_dtype(ToDtype(tensor.scalar_type()));
    encoded.add_data()->assign(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  }
  return encoded.SerializeAsString();
}

Sample Decode(const std::string& bytes) {
  v1::NamedTensors encoded;
  TORCH_CHECK(encoded.ParseFromString(bytes) && encoded.specs_size() == encoded.data_size(),
              "a prediction is damaged");
  Sample prediction;
  for (int i = 0; i < encoded.specs_size(); ++i) {
    const v1::TensorSpec& spec = encoded.specs(i);
    TORCH_CHECK(spec.names_size() == 1 && std::cmp_equal(ByteCount(spec), encoded.data(i).size()),
                "a prediction has a tensor of an unknown type or the wrong size");
    const std::vector<int64_t> shape(spec.shape().begin(), spec.shape().end());
    prediction[spec.names(0)] =
        at::from_blob(encoded.mutable_data(i)->data(), shape, ToScalarType(spec.dtype())).clone();
  }
  return prediction;
}

std::map<std::string, Term> Expand(const Terms& terms, int64_t samples) {
  std::map<std::string, Term> expanded;
  for (const auto& [name, given] : terms) {
    Term& term = expanded[name];
    if (const auto* mean = std::get_if<Mean>(&given)) {
      term = {Term::Form::kMean, mean->total, mean->count,    mean->weight,
              mean->floor,       mean->eps,   mean->min_count};
    } else if (const auto* sum = std::get_if<Sum>(&given)) {
      term = {Term::Form::kSum, sum->total, 0, sum->weight};
    } else {
      const auto& tensor = std::get<at::Tensor>(given);
      const at::Tensor wide = tensor.to(c10::promoteTypes(tensor.scalar_type(), at::kFloat));
      term = tensor.dim() == 0 ? Term{Term::Form::kScalar, wide, samples}
                               : Term{Term::Form::kMean, wide.sum(), tensor.numel()};
    }
  }
  return expanded;
}

Gathered ToGathered(const Gather& gather, int64_t samples) {
  Gathered gathered = {samples};
  for (const auto& [name, rows] : gather.stacked) gathered.values[name] = {{rows}};
  for (const auto& [name, entries] : gather.ragged) {
    if (gathered.values.contains(name)) {
      throw InputError("Step gathers \"" + name + "\" both as stacked and as ragged");
    }
    gathered.values[name] = {entries, /*is_list=*/true, std::vector<std::string>(entries.size())};
  }
  return gathered;
}

template <typename Make>
auto Seeded(uint64_t seed, c10::Device device, Make make) {
  SeedGenerators(seed, device);
  return make();
}

class NativeWorkload final : public Workload {
 public:
  NativeWorkload(const v1::Job& job, const TaskRegistry::Factory& factory, c10::Device device,
                 int loaders)
      : device_(device),
        task_(Seeded(job.seed(), device, [&] { return factory(TaskArgs(job)); })),
        data_(*task_, device, loaders),
        model_(Seeded(job.seed(), device, [&] { return task_->Model(); }), device),
        update_(*task_, model_, device) {}

  DataSource& data() override { return data_; }
  Attributes& attributes() override { return attributes_; }
  TaskUpdate& update() override { return update_; }

  void SetProgress(const TrainingProgress& progress) override { SetNativeProgress(progress); }
  void SetProbing(bool probing) override { SetNativeProbing(probing); }

  std::vector<Entry> State() override { return model_.State(); }
  void SetMode(Mode mode) override { model_.SetMode(mode); }
  void Seed(uint64_t seed) override { SeedGenerators(seed, device_); }

  StepResult Step(const LoadedBatch& batch, bool preserve) override {
    const Output output = task_->Step(model_.module(), OnDevice(batch, preserve));
    StepResult result{.losses = Expand(output.losses, batch.samples),
                      .metrics = Expand(output.metrics, batch.samples),
                      .gathered = ToGathered(output.gather, batch.samples)};
    if (Open(batch).split == Split::kTrain || output.predictions.empty()) return result;
    if (std::ssize(output.predictions) != batch.samples) {
      throw InputError(absl::StrCat("Step gave ", output.predictions.size(), " predictions for ",
                                    batch.samples, " samples; give one for each"));
    }
    for (const Sample& prediction : output.predictions) {
      result.predictions.push_back(Encode(prediction));
    }
    return result;
  }

  StepResult BatchLoss(const Gathered& batch) override {
    Gather gather;
    for (const auto& [name, value] : batch.values) {
      if (value.is_list) {
        gather.ragged[name] = value.tensors;
      } else {
        gather.stacked[name] = value.tensors.at(0);
      }
    }
    const Output output = task_->BatchLoss(model_.module(), gather);
    if (!output.predictions.empty() || !ToGathered(output.gather, 0).values.empty()) {
      throw InputError("BatchLoss may give only losses and metrics; Step gives the rest");
    }
    return {Expand(output.losses, batch.samples), Expand(output.metrics, batch.samples)};
  }

  at::Tensor ReferenceLoss(const LoadedBatch& batch) override {
    return task_->ReferenceLoss(model_.module(), OnDevice(batch, /*preserve=*/true));
  }

  void Backward(const at::Tensor& loss) override { loss.backward(); }

  void SyncBatchNorm(bool enabled) override { model_.SyncBatchNorm(enabled); }
  std::optional<double> ClaimBatchNorm(const at::Tensor& running_mean) override {
    return model_.ClaimBatchNorm(running_mean);
  }

  double LrFactor(int64_t step) override { return task_->LrFactor(step); }
  std::map<std::string, double> Evaluate(const std::vector<std::string>& predictions) override {
    std::vector<Sample> decoded;
    decoded.reserve(predictions.size());
    for (const std::string& bytes : predictions) decoded.push_back(Decode(bytes));
    return task_->Evaluate(decoded);
  }

 private:
  Batch OnDevice(const LoadedBatch& batch, bool preserve) const {
    return Transformed(Open(batch).batch, [&](const at::Tensor& t) {
      return t.to(t.options().device(device_), /*non_blocking=*/true, /*copy=*/preserve);
    });
  }

  const c10::Device device_;
  const std::unique_ptr<Task> task_;
  NativeLoader data_;
  Attributes attributes_;
  NativeModel model_;
  NativeUpdate update_;
};

}  // namespace

std::unique_ptr<Workload> MakeNativeWorkload(const v1::Job& job,
                                             const TaskRegistry::Factory& factory,
                                             c10::Device device, int loaders) {
  // The process may have run another job.
  SetNativeProgress({});
  SetNativeProbing(false);
  return std::make_unique<NativeWorkload>(job, factory, device, loaders);
}

}  // namespace gradsum
