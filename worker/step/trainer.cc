#include "worker/step/trainer.h"

#include <algorithm>
#include <future>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/functional/bind_front.h>
#include <c10/core/StreamGuard.h>
#include <xxhash.h>

#include "common/base/fault_point.h"
#include "common/base/input_error.h"
#include "common/step/agreement.h"
#include "common/step/protocol.h"
#include "common/step/shares.h"
#include "common/tensor/guard.h"
#include "worker/devices/streams.h"
#include "worker/step/data_digest.h"
#include "worker/step/evaluation.h"
#include "worker/step/passes.h"

namespace gradsum {

Trainer::Trainer(const v1::Job& job, std::unique_ptr<Workload> workload, const Backend& backend,
                 StreamToHub& hub)
    : device_(backend.device()),
      memory_(backend),
      hub_(hub),
      workload_(std::move(workload)),
      runner_(job, *workload_, device_),
      loader_(runner_),
      study_(runner_),
      check_(runner_, study_, absl::bind_front(&Trainer::ReportProgress, this)) {}

v1::Description Trainer::Describe() {
  v1::Description description;
  *description.mutable_train() = DescribeData(*workload_, Split::kTrain);
  *description.mutable_eval() = DescribeData(*workload_, Split::kEval);
  description.set_source_hash(workload_->SourceHash());
  const Replica& replica = runner_.replica();
  for (const at::Tensor& kept : replica.kept()) {
    const std::string bytes = BytesOf(kept);
    description.add_kept_hashes(XXH3_64bits(bytes.data(), bytes.size()));
  }

  const std::vector<int> order = study_.TryTraining();
  study_.TryEvaluation();
  description.set_evaluates_whole_batches(study_.evaluates_whole_batches());
  // After the trials, which may have imported more.
  for (const Workload::SourceFile& file : workload_->Sources()) {
    v1::Source& source = *description.add_sources();
    source.set_module(file.module);
    source.set_path(file.path);
    source.set_checksum(SourceChecksum(file.text));
  }
  v1::Schema& schema = *description.mutable_schema() = replica.schema();
  schema.clear_parameters();
  for (const int i : order) *schema.add_parameters() = replica.schema().parameters(i);
  return description;
}

void Trainer::Attach(const v1::Partition& partition, const Layout& layout, const GroupSpec& spec,
                     std::shared_ptr<DeviceGroup> group) {
  runner_.replica().Reorder(partition.schema().parameters());
  // The hub can then tell if another device waits for this one in an exchange.
  const auto end_exchanges = [this] {
    v1::DeviceEvent event;
    event.mutable_done();
    hub_.Write(event);
  };
  flat_ = std::make_unique<FlatModel>(runner_.replica().parameters(), layout, spec.buckets,
                                      std::move(group), end_exchanges);
  tables_ = std::make_unique<Tables>(runner_.replica(), runner_.job().optimizer(), layout,
                                     absl::bind_front(&Trainer::FetchRows, this));
}

void Trainer::Upload(bool first) {
  if (!first) {
    flat_->Backward(nullptr, BucketSender(0));
    return;
  }
  flat_->ContributeWeights(BucketSender(0));
  FaultPoint("upload");
  v1::DeviceEvent event;
  // One at a time, as tables and frozen weights may be larger than this host's free memory.
  const auto send = [&] {
    hub_.Write(event);
    if (v1::DeviceOrder taken; !hub_.Read(taken)) {
      ThrowIfError(absl::AbortedError("the worker is stopping"));
    }
  };
  tables_->Upload([&](v1::RowBlock block) {
    *event.mutable_row_block() = std::move(block);
    send();
  });
  for (int i = 0; i < runner_.replica().schema().kept_size(); ++i) {
    ForEachPiece(i, BytesOf(runner_.replica().kept()[i]), [&](v1::KeptPiece piece) {
      *event.mutable_piece() = std::move(piece);
      send();
    });
  }
}

void Trainer::CheckShare(const v1::Assignment& assignment) const {
  const auto fits = [](const v1::Range& range, int64_t size) {
    return range.begin() >= 0 && range.begin() <= range.end() && range.end() <= size &&
           range.groups() >= 0 && range.groups() <= SizeOf(range);
  };
  const v1::DeviceShare& share = assignment.devices(0);
  if (!fits(share.range(), runner_.size(assignment.evaluate() ? Split::kEval : Split::kTrain)) ||
      !fits(share.next(), runner_.size(Split::kTrain))) {
    ThrowIfError(absl::OutOfRangeError("the server asked for samples that the task doesn't have"));
  }
}

void Trainer::LoadEarly(const v1::LoadEarly& order) {
  const Timeline::Scope span = Span("load weights");
  flat_->LoadWeights(order.version(), order.size());
}

void Trainer::Work(const v1::DeviceWork& work) {
  const v1::Assignment& assignment = work.assignment();
  BeginAttempt(work);
  Exchanger exchanger(hub_, work, timeline_);
  const absl::Status status = Guard([&] {
    PendingReport pending;
    {
      exchanger_ = &exchanger;
      const absl::Cleanup forget_exchanger = [this] { exchanger_ = nullptr; };
      const absl::Status outcome =
          Guard([&] { pending = assignment.evaluate() ? Evaluate(work) : Train(work, exchanger); });
      ThrowIfError(outcome.ok() || redo_ ? outcome : check_.Explain(outcome));
    }
    if (redo_) return;
    ReportAndLoadAhead([&] {
      v1::DeviceEvent answer;
      v1::Report& report = *answer.mutable_report() = pending();
      if (redo_) return;
      v1::DeviceSeconds& seconds = *report.add_seconds();
      seconds.set_data(data_seconds_);
      seconds.set_data_ahead(data_ahead_seconds_);
      seconds.set_wait(exchanger.waited());
      seconds.set_network(exchanger.fetch_seconds());
      seconds.set_compute(SecondsBetween(work.sent_at(), SteadyNanos()) - seconds.data() -
                          seconds.wait() - seconds.network());
      *report.add_memory() = memory_.Read();
      Answer(std::move(answer));
    });
  });
  if (absl::IsResourceExhausted(status)) redo_ = v1::Redo::CAUSE_OUT_OF_MEMORY;
  if (redo_) return AskToRedo(assignment, status);
  ThrowIfError(status);
}

void Trainer::BeginAttempt(const v1::DeviceWork& work) {
  const v1::Assignment& assignment = work.assignment();
  CheckShare(assignment);
  const int64_t ordered_at = std::clamp(work.sent_at(), ahead_begin_, ahead_end_);
  data_seconds_ = SecondsBetween(ordered_at, ahead_end_);
  data_ahead_seconds_ = SecondsBetween(std::exchange(ahead_begin_, ahead_end_), ordered_at);
  if (work.load_weights()) {
    const Timeline::Scope span = Span("load weights");
    flat_->LoadWeights(assignment.base());
  }
  tables_->BeginAttempt(!assignment.evaluate() && runner_.job().consistency().max_staleness() > 0);
  runner_.state().RunAhead(work.changes_ahead());
  redo_.reset();
  unfrozen_.clear();
}

// A GPU is still at work when backward returns. Another thread then waits for it and reports, so
// that the loading overlaps both the GPU's work and the wait for the next assignment.
void Trainer::ReportAndLoadAhead(const std::function<void()>& send_report) {
  std::future<int64_t> reported_at;
  if (device_.is_cpu()) {
    send_report();
  } else {
    reported_at = std::async(std::launch::async, [&, stream = CurrentStream(device_)] {
      const c10::StreamGuard guard(stream);
      send_report();
      return SteadyNanos();
    });
  }
  ahead_begin_ = SteadyNanos();
  {
    const Timeline::Scope span = Span("load samples");
    loader_.LoadAhead();
  }
  ahead_end_ = SteadyNanos();
  if (reported_at.valid()) ahead_begin_ = std::clamp(reported_at.get(), ahead_begin_, ahead_end_);
}

void Trainer::AskToRedo(const v1::Assignment& assignment, const absl::Status& cause) {
  v1::DeviceEvent answer;
  v1::Redo& redo = *answer.mutable_redo();
  redo.set_attempt(assignment.attempt());
  redo.set_cause(redo_.value_or(v1::Redo::CAUSE_UNSPECIFIED));
  redo.set_message(std::string(cause.message()));
  redo.set_evaluate(assignment.evaluate());
  redo.mutable_unfrozen()->Assign(unfrozen_.begin(), unfrozen_.end());
  const v1::DeviceShare& share = assignment.devices(0);
  for (const v1::Range& pass : PassesOver(share.range(), share.pass_size())) {
    redo.set_samples(std::max(redo.samples(), SizeOf(pass)));
  }
  // First, because it releases the devices that wait for this one in an exchange, and Abandon may
  // wait for them.
  Answer(std::move(answer));
  if (!assignment.evaluate()) flat_->Abandon();
  tables_->ClearGradients();
}

void Trainer::Answer(v1::DeviceEvent answer) {
  timeline_.AttachTo(answer);
  hub_.Write(answer);
}

void Trainer::ReportProgress(std::string text) {
  v1::DeviceEvent event;
  event.mutable_progress()->set_text(std::move(text));
  hub_.Write(event);
}

PendingReport Trainer::Evaluate(const v1::DeviceWork& work) {
  const v1::DeviceShare& share = work.assignment().devices(0);
  const Timeline::Scope span = Span("evaluate");
  FaultPoint("evaluate");
  const auto send = [&](v1::Predictions predictions) {
    predictions.set_attempt(work.assignment().attempt());
    v1::DeviceEvent event;
    *event.mutable_predictions() = std::move(predictions);
    hub_.Write(event);
  };
  int64_t reported_at = SteadyNanos();
  const auto check = [&](const SampleRequest& request, const Measurement::Call& pass) {
    // So the job's step timeout applies to a pass, and not to the whole set.
    if (SecondsBetween(reported_at, SteadyNanos()) > 0.1) {
      ReportProgress("");
      reported_at = SteadyNanos();
    }
    if (!work.alone() && !check_.Recognizes(request, pass)) check_.CatchUp();
  };
  v1::Report report =
      EvaluateShare(runner_, study_, share.range(), share.pass_size(), {send, check});
  loader_.Announce(share.next(), share.next_pass_size());
  return [report] { return report; };
}

void Trainer::Receive(const v1::KeptPiece& piece) {
  runner_.state().Receive(piece);
  // The task's dataset and collate may read its state, as for a curriculum.
  if (piece.attribute().starts_with(kTasksOwnPrefix)) loader_.StopLoadingAhead();
}

void Trainer::Receive(const v1::Predictions& predictions) {
  predictions_.insert(predictions_.end(), predictions.values().begin(), predictions.values().end());
}

v1::Report Trainer::Score() { return ScorePredictions(runner_, std::exchange(predictions_, {})); }

v1::Rows Trainer::FetchRows(v1::Rows wanted) {
  if (exchanger_ == nullptr) {
    throw InputError("the table \"" + runner_.replica().tables()[wanted.table()].name +
                     "\" is on the shards, and can be read only in the task's step");
  }
  return exchanger_->Fetch(std::move(wanted));
}

void Trainer::SendRowGradients(double loss_scale) {
  if (runner_.replica().tables().empty()) return;
  const Timeline::Scope span = Span("gather rows");
  v1::DeviceEvent event;
  *event.mutable_row_gradients() = tables_->TakeGradients(loss_scale);
  hub_.Write(event);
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
