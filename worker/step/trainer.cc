#include "worker/step/trainer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <ATen/Context.h>
#include <ATen/core/grad_mode.h>

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/job/suggest.h"
#include "common/step/protocol.h"
#include "common/step/shares.h"
#include "common/step/tally.h"
#include "common/tensor/guard.h"
#include "worker/step/backward_order.h"

namespace gradsum {
namespace {

std::unique_ptr<Task> MakeTask(const v1::Job& job, const TaskRegistry& tasks) {
  const auto factory = tasks.factories().find(job.task());
  if (factory != tasks.factories().end()) {
    at::manual_seed(job.seed());
    return factory->second(TaskArgs(job));
  }
  std::vector<std::string> names;
  for (const auto& [name, unused] : tasks.factories()) names.push_back(name);
  const auto origin = job.origins().find("task");
  throw InputError(absl::StrCat(origin != job.origins().end() ? origin->second + ": " : "",
                                "unknown task \"", job.task(), "\"; ", Suggest(job.task(), names)));
}

std::shared_ptr<torch::nn::Module> MakeModel(const v1::Job& job, Task& task) {
  at::manual_seed(job.seed());
  return task.Model();
}

}  // namespace

Trainer::Trainer(const v1::Job& job, const TaskRegistry& tasks, c10::Device device,
                 StreamToHub& hub)
    : job_(job),
      device_(device),
      hub_(hub),
      task_(MakeTask(job, tasks)),
      loader_(job, *task_, device),
      replica_(MakeModel(job, *task_), device),
      kept_(replica_.kept(), replica_.schema()) {}

v1::Description Trainer::Describe() {
  v1::Description description;
  *description.mutable_train() = loader_.Describe(Split::kTrain);
  *description.mutable_eval() = loader_.Describe(Split::kEval);
  for (int i = 0; i < replica_.schema().kept_size(); ++i) {
    description.add_kept_hashes(kept_.Hash(i));
  }

  // Two samples are the fewest that BatchNorm takes.
  v1::Range trial;
  trial.set_end(std::min({int64_t{2}, job_.batch_size(), description.train().size()}));
  const std::vector<int> order = LearnBackwardOrder(replica_.parameters(), [&] {
    return Forward(Split::kTrain, trial, loader_.Take(Split::kTrain, trial));
  });
  v1::Report undone;
  kept_.NoteChanges(undone);
  kept_.Restore();

  v1::Schema& schema = *description.mutable_schema() = replica_.schema();
  schema.clear_parameters();
  for (const int i : order) *schema.add_parameters() = replica_.schema().parameters(i);
  return description;
}

void Trainer::Attach(const v1::Partition& partition, const Layout& layout, const GroupSpec& spec,
                     std::shared_ptr<DeviceGroup> group) {
  replica_.Reorder(partition.schema().parameters());
  flat_ =
      std::make_unique<FlatModel>(replica_.parameters(), layout, spec.buckets, std::move(group));
}

void Trainer::Upload(bool first) {
  if (!first) {
    flat_->Backward(at::Tensor(), BucketSender(0));
    return;
  }
  flat_->ContributeWeights(BucketSender(0));
  v1::DeviceEvent event;
  for (int i = 0; i < replica_.schema().kept_size(); ++i) {
    for (v1::KeptPiece& piece : CutIntoPieces(i, kept_.Bytes(i))) {
      *event.mutable_piece() = std::move(piece);
      hub_.Write(event);
    }
  }
}

v1::Report Trainer::Work(const v1::DeviceWork& work) {
  if (work.load_weights()) flat_->LoadWeights();
  kept_.Restore();
  return work.assignment().evaluate() ? Evaluate(work.assignment()) : Train(work);
}

template <typename Body>
void Trainer::OnSamples(Split split, const v1::Range& range, Body body) {
  if (const absl::Status status = Guard(body); !status.ok()) {
    ThrowIfError(WithContext(status, loader_.NameSamples(split, range)));
  }
}

v1::Report Trainer::Train(const v1::DeviceWork& work) {
  const v1::Assignment& assignment = work.assignment();
  const v1::Range& range = assignment.range();
  const double lr_factor = LrFactor(assignment);
  v1::Report report;
  if (SizeOf(range) == 0) {
    loader_.Prefetch(Split::kTrain, assignment.next());
    flat_->Backward(at::Tensor(), BucketSender(lr_factor));
    return report;
  }
  OnSamples(Split::kTrain, range, [&] {
    Batch batch = loader_.Take(Split::kTrain, range);
    loader_.Prefetch(Split::kTrain, assignment.next());
    const std::optional<CountsByName> announced = task_->Counts(batch);
    if (announced) SendCounts(work, *announced);
    const Output output = Forward(Split::kTrain, range, std::move(batch));
    if (!announced) SendCounts(work, ReadCounts(output));

    // Before backward, because a gradient that mixes terms can't be re-weighted afterwards.
    const std::optional<v1::Counts> counts = AwaitBatchCounts(work);
    const bool whole = flat_->Backward(counts ? ShareOfLoss(output, *counts) : at::Tensor(),
                                       BucketSender(lr_factor));
    report = ReadReport(output);
    report.set_redo(!whole);
    if (announced) CheckCounts(*announced, report);
  });
  report.set_samples(SizeOf(range));
  report.set_lr_factor(lr_factor);
  kept_.NoteChanges(report);
  return report;
}

v1::Report Trainer::Evaluate(const v1::Assignment& assignment) {
  const at::NoGradGuard no_grad;
  const auto pass_from = [&](int64_t begin) {
    v1::Range pass;
    pass.set_begin(begin);
    pass.set_end(std::min(begin + assignment.pass_size(), assignment.range().end()));
    return pass;
  };
  v1::Report total;
  for (v1::Range pass = pass_from(assignment.range().begin()); SizeOf(pass) > 0;
       pass = pass_from(pass.end())) {
    OnSamples(Split::kEval, pass, [&] {
      Batch batch = loader_.Take(Split::kEval, pass);
      loader_.Prefetch(Split::kEval, pass_from(pass.end()));
      v1::Report report = ReadReport(Forward(Split::kEval, pass, std::move(batch)));
      report.set_samples(SizeOf(pass));
      ThrowIfError(AddReport(total, report));
    });
  }
  loader_.Prefetch(Split::kTrain, assignment.next());
  v1::Report undone;
  kept_.NoteChanges(undone);
  return total;
}

Output Trainer::Forward(Split split, const v1::Range& range, Batch batch) {
  // Devices must not share dropout masks, and a redone share should draw the same ones.
  at::manual_seed(DeriveSeed(job_.seed(), SeedUse::kPass,
                             {static_cast<int>(split), range.epoch(), range.begin()}));
  replica_.SetTraining(split == Split::kTrain);
  return task_->Step(replica_.model(), ToDevice(std::move(batch), device_));
}

void Trainer::SendCounts(const v1::DeviceWork& work, const CountsByName& counts) {
  own_counts_.Clear();
  own_counts_.set_attempt(work.assignment().attempt());
  own_counts_.mutable_counts()->insert(counts.begin(), counts.end());
  if (work.alone()) return;
  v1::DeviceEvent event;
  *event.mutable_counts() = own_counts_;
  hub_.Write(event);
}

std::optional<v1::Counts> Trainer::AwaitBatchCounts(const v1::DeviceWork& work) {
  if (work.alone()) return own_counts_;
  v1::DeviceOrder order;
  if (!hub_.Read(order)) ThrowIfError(absl::CancelledError("the worker is stopping"));
  return order.has_counts() ? std::optional(order.counts()) : std::nullopt;
}

FlatModel::OnBucket Trainer::BucketSender(double lr_factor) {
  return [this, lr_factor](v1::BucketReady ready) {
    ready.set_lr_factor(lr_factor);
    v1::DeviceEvent event;
    *event.mutable_bucket() = std::move(ready);
    hub_.Write(event);
  };
}

double Trainer::LrFactor(const v1::Assignment& assignment) const {
  const double factor = task_->LrFactor(assignment.step());
  if (!std::isfinite(factor) || factor < 0) {
    throw InputError(absl::StrCat("the task's LrFactor(", assignment.step(), ") is ", factor));
  }
  return assignment.lr_factor() * factor;
}

}  // namespace gradsum
