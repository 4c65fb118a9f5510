#include "worker/step/trainer.h"

#include <algorithm>
#include <utility>

#include "common/step/protocol.h"
#include "worker/step/backward_order.h"
#include "worker/step/passes.h"

namespace gradsum {
namespace {

v1::DatasetSpec ToSpec(Workload::DatasetFacts facts) {
  v1::DatasetSpec spec;
  spec.set_size(facts.size);
  spec.set_fingerprint(facts.fingerprint);
  return spec;
}

}  // namespace

Trainer::Trainer(const v1::Job& job, std::unique_ptr<Workload> workload, c10::Device device,
                 StreamToHub& hub)
    : job_(job),
      device_(device),
      hub_(hub),
      workload_(std::move(workload)),
      train_size_(workload_->Describe(Split::kTrain).size),
      replica_(workload_->State()),
      kept_(replica_.kept(), replica_.schema(), job.group_size() > 0) {}

v1::Description Trainer::Describe() {
  v1::Description description;
  *description.mutable_train() = ToSpec(workload_->Describe(Split::kTrain));
  *description.mutable_eval() = ToSpec(workload_->Describe(Split::kEval));
  description.set_source_hash(workload_->SourceHash());
  for (int i = 0; i < replica_.schema().kept_size(); ++i) {
    description.add_kept_hashes(kept_.Hash(i));
  }

  // Two samples are the fewest that BatchNorm takes.
  v1::Range trial;
  trial.set_end(std::min({int64_t{2}, job_.batch_size(), train_size_}));
  const auto forward = [&] {
    workload_->SetMode(Workload::Mode::kTrain);
    const AnyBatch batch = workload_->Take(RequestFor(job_, Split::kTrain, train_size_, trial));
    return RunForward(*workload_, job_, device_, Split::kTrain, trial, batch, /*preserve=*/true);
  };
  const std::vector<int> order = LearnBackwardOrder(
      replica_.parameters(), forward, [&](const at::Tensor& loss) { workload_->Backward(loss); });
  UndoBuffers();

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
    flat_->Backward(nullptr, BucketSender(0));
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

v1::Report Trainer::Evaluate(const v1::Assignment& assignment) {
  v1::Report report = EvaluateShare(*workload_, job_, device_, assignment.range(),
                                    assignment.pass_size(), [&](v1::Predictions predictions) {
                                      predictions.set_attempt(assignment.attempt());
                                      v1::DeviceEvent event;
                                      *event.mutable_predictions() = std::move(predictions);
                                      hub_.Write(event);
                                    });
  PrefetchShare(assignment.next());
  UndoBuffers();
  return report;
}

void Trainer::Receive(const v1::Predictions& predictions) {
  predictions_.insert(predictions_.end(), predictions.values().begin(), predictions.values().end());
}

v1::Report Trainer::Score() {
  v1::Report report;
  report.set_samples(std::ssize(predictions_));
  for (const auto& [name, value] : workload_->Evaluate(std::exchange(predictions_, {}))) {
    v1::Term& metric = *report.add_metrics();
    metric.set_name(name);
    metric.set_total(value);
    metric.set_is_sum(true);
  }
  return report;
}

void Trainer::PrefetchShare(const v1::Range& share) {
  std::vector<SampleRequest> requests;
  for (const v1::Range& pass : PassesOver(share)) {
    requests.push_back(RequestFor(job_, Split::kTrain, train_size_, pass));
  }
  workload_->Prefetch(requests);
}

void Trainer::ReportBuffers(v1::Report& report) {
  workload_->SettleBuffers();
  kept_.NoteChanges(report);
}

void Trainer::UndoBuffers() {
  v1::Report undone;
  ReportBuffers(undone);
  kept_.Restore();
}

FlatModel::OnBucket Trainer::BucketSender(double lr_factor) {
  return [this, lr_factor](v1::BucketReady ready) {
    ready.set_lr_factor(lr_factor);
    v1::DeviceEvent event;
    *event.mutable_bucket() = std::move(ready);
    hub_.Write(event);
  };
}

}  // namespace gradsum
