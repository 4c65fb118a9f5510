#include "worker/trainer/trainer.h"

#include <algorithm>
#include <future>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/functional/bind_front.h>
#include <c10/core/StreamGuard.h>

#include "common/base/fault_point.h"
#include "common/base/input_error.h"
#include "common/codec/wire_formats.h"
#include "common/config/consistency.h"
#include "common/protocol/limits.h"
#include "common/protocol/plan.h"
#include "common/protocol/protocol.h"
#include "common/protocol/shares.h"
#include "common/tensor/guard.h"
#include "worker/devices/streams.h"
#include "worker/model/passes.h"
#include "worker/trainer/training_step.h"
#include "worker/verify/evaluation.h"

namespace gradsum {

namespace {

// The task's dataset and collate may read the task's state, as for a curriculum.
bool ChangesTask(const v1::DeviceOrder& order, const TaskUpdate::Traits& traits) {
  const auto is_tasks = [](const auto& state) {
    return state.attribute().starts_with(kTasksOwnPrefix);
  };
  return !traits.first_member.empty() || std::ranges::any_of(order.state().pieces(), is_tasks) ||
         std::ranges::any_of(order.commit().changes(), is_tasks);
}

}  // namespace

Trainer::Trainer(const v1::DeviceLoad& load, std::unique_ptr<Workload> workload,
                 const Backend& backend, StreamToAgent& agent)
    : rank_(load.rank()),
      devices_(load.devices_size()),
      device_(backend.device()),
      backend_(backend),
      agent_(agent),
      workload_(std::move(workload)),
      runner_(load.job(), *workload_, device_),
      loader_(runner_),
      study_(runner_),
      check_(runner_, study_, absl::bind_front(&Trainer::ReportProgress, this)) {
  // Outside an attempt, nobody waits, and another thread may be writing to the agent.
  workload_->data().OnReadingPast([this] {
    if (exchanger_ != nullptr) ReportProgress("reading past samples of the stream");
  });
}

void Trainer::Attach(const v1::DeviceSetup& setup, const Layout& layout,
                     std::shared_ptr<DeviceGroup> group, const DeviceBarrier& barrier,
                     ExchangeWithWorkers workers) {
  group_ = std::move(group);
  barrier_ = std::make_unique<DeviceBarrier>(barrier);
  workers_ = std::move(workers);
  runner_.replica().Reorder(setup.partition().schema().parameters());
  if (setup.trace()) timeline_.Enable(Timeline::Mode::kKeepApart);
  // The agent can then tell if another device waits for this one in an exchange.
  const auto end_exchanges = [this] {
    v1::DeviceEvent event;
    event.mutable_wait()->set_kind(v1::Wait::KIND_AT_END);
    if (exchanger_ != nullptr) {
      event.mutable_wait()->set_exchanges(exchanger_->collective().exchanges());
    }
    agent_.Write(event);
  };
  reducer_ = std::make_unique<Reducer>(runner_.replica().parameters(), layout,
                                       layout.Buckets(setup.bucket_size(), devices_), group_,
                                       end_exchanges);
  tables_ = std::make_unique<Tables>(runner_.replica(), runner_.job().optimizer(), layout,
                                     absl::bind_front(&Trainer::FetchRows, this));
  const Updater::Parts parts = {
      runner_, *reducer_, agent_, backend_, rank_, absl::bind_front(&Trainer::BucketSender, this)};
  if (layout.sums_only()) {
    updater_ = MakeDeviceUpdater(parts, description_);
  } else {
    updater_ = HasLocalSteps(runner_.job()) ? MakeLocalUpdater(parts) : MakeShardUpdater(parts);
  }
}

void Trainer::Obey(const v1::DeviceOrder& order) {
  // A Drop may come after the attempt has ended, and then calls for nothing.
  v1::DeviceEvent answer;
  if (order.has_work()) {
    Work(order.work());
  } else if (order.has_upload()) {
    Upload();
    answer.mutable_report();
  } else if (order.has_stage()) {
    const Format format =
        order.stage().is_encoded() ? FormatOf(runner_.job().wire()) : Format::kFloat32;
    group_->Stage(order.stage().first(), order.stage().end(), format, /*is_idle=*/true);
  } else if (order.has_adopt()) {
    group_->Adopt(order.adopt().as_update());
  } else if (order.has_changed_rows()) {
    tables_->Receive(order.changed_rows());
  } else if (order.has_predictions()) {
    // An earlier scoring may have been cut short.
    if (order.predictions().first() == 0) predictions_.clear();
    const auto& values = order.predictions().values();
    predictions_.insert(predictions_.end(), values.begin(), values.end());
  } else if (order.has_score()) {
    *answer.mutable_report() = ScorePredictions(runner_, std::exchange(predictions_, {}));
  } else if (!order.has_drop() && !order.has_counts() && !order.has_rows()) {
    const Timeline::Scope span =
        Span(order.has_commit() || order.has_local_update() ? "update" : "copy state");
    updater_->Obey(order);
    if (ChangesTask(order, runner_.update_traits())) loader_.NoteTaskChanged();
  }
  if (answer.has_report()) agent_.Write(answer);
}

void Trainer::GiveUp(const v1::DeviceOrder& order) {
  if (!order.has_work() || order.work().assignment().evaluate()) return;
  if (updater_->holds_state()) reducer_->Abandon();
}

void Trainer::Upload() {
  updater_->Upload();
  if (rank_ != 0) return;
  // One at a time, as tables may be larger than this host's free memory.
  tables_->Upload([&](v1::RowBlock block) {
    v1::DeviceEvent event;
    *event.mutable_row_block() = std::move(block);
    agent_.Write(event);
    AwaitOrder(agent_);
  });
}

void Trainer::CheckShare(const v1::Assignment& assignment) const {
  const auto fits = [](const v1::Range& range, int64_t size) {
    return range.begin() >= 0 && range.begin() <= range.end() && range.end() <= size &&
           range.groups() >= 0 && range.groups() <= SizeOf(range);
  };
  const v1::DeviceShare& share = assignment.devices(0);
  const int64_t epoch_size =
      EpochsMayDiffer(description_.train()) ? kMaxSamples : description_.train().size();
  if (!fits(share.range(), assignment.evaluate() ? description_.eval().size() : epoch_size) ||
      !fits(share.next(), epoch_size)) {
    ThrowIfError(absl::OutOfRangeError("the server asked for samples that the task doesn't have"));
  }
}

void Trainer::Work(const v1::DeviceWork& work) {
  const v1::Assignment& assignment = work.assignment();
  BeginAttempt(work);
  Exchanger exchanger(
      {agent_, *barrier_, group_->collective(), workers_, *reducer_, timeline_, rank_, devices_},
      work);
  v1::Redo redo;
  const auto must_redo = [&] { return redo.cause() != v1::Redo::CAUSE_UNSPECIFIED; };
  const absl::Status status = Guard([&] {
    TrainingStep step({runner_, loader_, study_, check_, *reducer_, timeline_,
                       absl::bind_front(&Trainer::BucketSender, this), updater_->holds_state()},
                      work, exchanger, redo);
    PendingReport pending;
    {
      exchanger_ = &exchanger;
      const absl::Cleanup forget_exchanger = [this] { exchanger_ = nullptr; };
      const absl::Status outcome =
          Guard([&] { pending = assignment.evaluate() ? Evaluate(work) : step.Run(); });
      ThrowIfError(outcome.ok() || must_redo() ? outcome : check_.Explain(outcome));
    }
    if (must_redo()) return;
    const Updater::ReportFinisher finish =
        assignment.evaluate() ? nullptr : updater_->EndBackward(assignment);
    ReportAndLoadAhead([&] {
      v1::DeviceEvent answer;
      v1::Report& report = *answer.mutable_report() = pending();
      if (must_redo()) return;
      if (finish) finish(report);
      if (!assignment.evaluate() && report.samples() > 0) SendRowGradients(assignment.loss_scale());
      v1::DeviceSeconds& seconds = *report.add_seconds();
      seconds.set_data(data_seconds_ + step.data_seconds());
      seconds.set_data_ahead(data_ahead_seconds_);
      seconds.set_wait(exchanger.waited());
      seconds.set_network(exchanger.fetch_seconds());
      seconds.set_compute(SecondsBetween(work.sent_at(), SteadyNanos()) - seconds.data() -
                          seconds.wait() - seconds.network());
      *report.add_memory() = ReadMemory();
      Answer(std::move(answer));
    });
  });
  if (absl::IsResourceExhausted(status)) redo.set_cause(v1::Redo::CAUSE_OUT_OF_MEMORY);
  if (!must_redo()) return ThrowIfError(status);
  if (!status.ok()) redo.set_message(std::string(status.message()));
  AskToRedo(assignment, std::move(redo));
}

void Trainer::BeginAttempt(const v1::DeviceWork& work) {
  const v1::Assignment& assignment = work.assignment();
  CheckShare(assignment);
  const int64_t ordered_at = std::clamp(work.sent_at(), ahead_begin_, ahead_end_);
  data_seconds_ = SecondsBetween(ordered_at, ahead_end_);
  data_ahead_seconds_ = SecondsBetween(std::exchange(ahead_begin_, ahead_end_), ordered_at);
  reducer_->ExpectGradient(assignment.keeps_gradient());
  v1::TrainingProgress progress = assignment.progress();
  progress.set_is_leader(progress.is_leader() && rank_ == 0);
  progress.set_steps_done(assignment.step());
  runner_.SetProgress(progress);
  for (const v1::Bookmark& bookmark : assignment.bookmarks()) {
    runner_.sampler(Split::kTrain).Receive(bookmark);
  }
  std::optional<Timeline::Scope> span;
  if (work.load_weights()) span.emplace(timeline_, "", "load weights");
  updater_->BeginAttempt(work);
  tables_->BeginAttempt(!assignment.evaluate() && runner_.job().consistency().max_staleness() > 0);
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

void Trainer::AskToRedo(const v1::Assignment& assignment, v1::Redo redo) {
  redo.set_evaluate(assignment.evaluate());
  const v1::DeviceShare& share = assignment.devices(0);
  std::vector<v1::Range> passes = PassesOver(share.range(), share.pass_size());
  if (assignment.evaluate() && !passes.empty()) {
    passes = EvaluationPassesOver(runner_, study_, passes[0], share.pass_size());
  }
  for (const v1::Range& pass : passes) redo.set_samples(std::max(redo.samples(), SizeOf(pass)));
  v1::DeviceEvent answer;
  *answer.mutable_redo() = std::move(redo);
  // First, because it releases the devices that wait for this one in an exchange, and Abandon may
  // wait for them.
  Answer(std::move(answer));
  if (!assignment.evaluate()) reducer_->Abandon();
  tables_->ClearGradients();
}

void Trainer::Answer(v1::DeviceEvent answer) {
  timeline_.AttachTo(answer);
  agent_.Write(answer);
}

void Trainer::ReportProgress(std::string text) {
  v1::DeviceEvent event;
  event.mutable_progress()->set_text(std::move(text));
  agent_.Write(event);
}

PendingReport Trainer::Evaluate(const v1::DeviceWork& work) {
  const v1::DeviceShare& share = work.assignment().devices(0);
  const Timeline::Scope span = Span("evaluate");
  FaultPoint("evaluate");
  const auto send = [&](v1::Predictions predictions) {
    predictions.set_attempt(work.assignment().attempt());
    v1::DeviceEvent event;
    *event.mutable_predictions() = std::move(predictions);
    agent_.Write(event);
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

// At most once a second, so that short steps don't pay for it.
const v1::DeviceMemory& Trainer::ReadMemory() {
  const int64_t now = SteadyNanos();
  if (memory_read_at_ != 0 && SecondsBetween(memory_read_at_, now) < 1) return memory_;
  memory_read_at_ = now;
  const DeviceMemory memory = backend_.ReadMemory();
  memory_.set_used_bytes(memory.used_bytes);
  memory_.set_total_bytes(memory.total_bytes);
  return memory_;
}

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
  agent_.Write(event);
}

Reducer::OnBucket Trainer::BucketSender(double lr_factor) {
  return [this, lr_factor](v1::BucketReady ready) {
    ready.set_lr_factor(lr_factor);
    v1::DeviceEvent event;
    *event.mutable_bucket() = std::move(ready);
    agent_.Write(event);
  };
}

}  // namespace gradsum
