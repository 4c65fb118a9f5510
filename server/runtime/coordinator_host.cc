#include "server/runtime/coordinator_host.h"

#include <unistd.h>

#include <algorithm>
#include <thread>
#include <utility>

#include <absl/time/clock.h>

#include "common/base/background_writer.h"
#include "common/base/fault_point.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"

namespace gradsum {
namespace {

// Nothing follows a Stop or Rejoin.
template <typename Tell>
void Post(BlockingQueue<Tell>& outbox, Tell tell) {
  const bool last = tell.message.has_stop() || tell.message.has_rejoin();
  outbox.Push(std::move(tell));
  if (last) outbox.Close();
}

template <typename Tell>
void Post(const std::map<MemberId, BlockingQueue<Tell>*>& outboxes, MemberId id, Tell& tell) {
  if (const auto found = outboxes.find(id); found != outboxes.end()) {
    Post(*found->second, std::move(tell));
  }
}

void Show(std::ostringstream& screen) {
  if (screen.view().empty()) return;
  BackgroundWriter::ForStdout().PostText(STDOUT_FILENO, std::exchange(screen, {}).str());
}

}  // namespace

CoordinatorHost::CoordinatorHost(std::unique_ptr<Coordinator> coordinator, LogOpener open_log,
                                 std::shared_ptr<TraceFile> trace)
    : open_log_(std::move(open_log)),
      trace_(std::move(trace)),
      disk_([this](const v1::WorkRequest& message) {
        absl::MutexLock lock(&mutex_);
        Execute(coordinator_->OnDisk(message));
      }),
      coordinator_(std::move(coordinator)) {}

void CoordinatorHost::ServeWorker(MessageStream<v1::WorkRequest, v1::WorkResponse>& stream) {
  if (v1::WorkRequest first; stream.Read(first)) {
    Serve(stream, std::move(first), workers_, &Coordinator::OnWorker);
  }
}

void CoordinatorHost::ServeShard(MessageStream<v1::ServeRequest, v1::ServeResponse>& stream,
                                 v1::ServeRequest first) {
  Serve(stream, std::move(first), shards_, &Coordinator::OnShard);
}

template <typename In, typename Out, typename Tell>
void CoordinatorHost::Serve(MessageStream<In, Out>& stream, In message, Outboxes<Tell>& outboxes,
                            Commands (Coordinator::*handle)(MemberId, const In&)) {
  if (!message.has_hello()) return;
  BlockingQueue<Tell> outbox;
  MemberId id = 0;
  {
    absl::MutexLock lock(&mutex_);
    id = ++last_member_;
    outboxes.open[id] = &outbox;
    if (outboxes.farewell) Post(outbox, *outboxes.farewell);
  }
  const std::jthread writer([&] {
    while (const std::optional<Tell> tell = outbox.Pop()) {
      tell->ForEachMessage([&](const Out& out) { stream.Write(out); });
    }
  });
  // A second hello would bring back a member that was dismissed.
  do {
    absl::MutexLock lock(&mutex_);
    if (message.has_spans()) Trace(coordinator_->NameOf(id), message.spans());
    Execute((*coordinator_.*handle)(id, message));
  } while (stream.Read(message) && !message.has_hello());
  stream.Close();
  outbox.Close();
  absl::MutexLock lock(&mutex_);
  outboxes.open.erase(id);
  Execute(coordinator_->OnDisconnect(id));
  assigned_at_.erase(id);
}

void CoordinatorHost::Execute(Commands commands) {
  const int64_t now = SteadyNanos();
  absl::Status status;
  for (Command& command : commands) {
    if (auto* to_worker = std::get_if<TellWorker>(&command)) {
      if (to_worker->message.has_assignment()) assigned_at_[to_worker->worker] = now;
      if (to_worker->message.assignment().evaluate() && evaluation_began_at_ == 0) {
        evaluation_began_at_ = now;
      }
      Post(workers_.open, to_worker->worker, *to_worker);
    } else if (auto* to_shard = std::get_if<TellShard>(&command)) {
      Post(shards_.open, to_shard->shard, *to_shard);
    } else if (auto* to_disk = std::get_if<TellDisk>(&command)) {
      disk_.Deliver(std::move(to_disk->message));
    } else if (const auto* notice = std::get_if<Notice>(&command)) {
      (notice->warning ? LogWarning : LogInfo)(notice->text);
    } else if (const auto* begins = std::get_if<TrainingBegins>(&command)) {
      status.Update(Begin(*begins));
      // Workers must not be moved on by a coordinator that the run folder doesn't know of.
      if (!status.ok()) break;
    } else if (auto* record = std::get_if<Record>(&command)) {
      Log(std::move(*record), now);
    } else if (auto* request = std::get_if<IoRequest>(&command)) {
      io_requests_.push_back(std::move(*request));
    } else {
      ending_ = std::get<Termination>(command);
      disk_.Close();
      if (progress_) progress_->Clear();
      Show(screen_);
    }
  }
  if (!status.ok()) Execute(coordinator_->End({status}));
}

absl::Status CoordinatorHost::Begin(const TrainingBegins& begins) {
  // First, so that the time that a long log takes doesn't count towards the pace.
  GRADSUM_ASSIGN_OR_RETURN(logs_, open_log_(begins));
  model_ = begins.model;
  progress_.emplace(
      screen_,
      Progress::Options{begins.total_steps, begins.total_epochs, StdoutColumns,
                        begins.evaluation.every_steps(), begins.evaluation.every_epochs()},
      absl::Now());
  bottleneck_.emplace(begins.facts);
  return absl::OkStatus();
}

void CoordinatorHost::Log(Record record, int64_t committed_at) {
  FaultPoint("commit");
  const auto assigned = assigned_at_.find(record.member);
  int64_t began_at = assigned != assigned_at_.end() ? assigned->second : committed_at;
  if (record.evaluation) began_at = std::exchange(evaluation_began_at_, 0);
  if (!record.evaluation) {
    // What is left after the last device's report went on the rest of the push, and the update.
    const double rest =
        SecondsBetween(began_at, committed_at) - record.earlier_seconds - record.seconds.Total();
    if (!record.round_goes_on) record.seconds.network += std::max(rest, 0.0);
    if (const auto advice = bottleneck_ ? bottleneck_->Note(record) : std::nullopt) {
      LogInfo(*advice);
    }
  }
  if (trace_ != nullptr && !record.round_goes_on) {
    v1::Spans own;
    v1::Span& span = *own.add_spans();
    // Async steps overlap.
    span.set_lane(record.batch > 0 ? "steps of " + coordinator_->NameOf(record.member) : "steps");
    span.set_name(record.evaluation ? "evaluation" : absl::StrCat("step ", record.step));
    span.set_begin(began_at);
    span.set_end(committed_at);
    own.set_sent_at(SteadyNanos());
    Trace("coordinator", own);
  }
  const absl::Time now = absl::Now();
  if (progress_) progress_->Show(record, now);
  Show(screen_);
  results_.Note(record, now);
  if (logs_) logs_->Append(std::move(record), now);
}

void CoordinatorHost::Trace(const std::string& process, const v1::Spans& spans) {
  if (trace_ == nullptr || process.empty()) return;
  BackgroundWriter::ForFiles().Post([trace = trace_, process, spans, now = SteadyNanos()] {
    if (const absl::Status status = trace->Add(process, spans, now); !status.ok()) {
      LogWarning(absl::StrCat("the trace ends here: ", status.message()));
    }
  });
}

absl::Status CoordinatorHost::FlushLog() {
  std::optional<RunLogs> logs;
  {
    absl::MutexLock lock(&mutex_);
    logs = logs_;
  }
  return logs ? logs->FlushAll() : absl::OkStatus();
}

std::variant<IoRequest, Termination> CoordinatorHost::AwaitIoRequest() {
  const auto any = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return ending_ || !io_requests_.empty();
  };
  absl::MutexLock lock(&mutex_, absl::Condition(&any));
  if (ending_) return *ending_;
  IoRequest request = std::move(io_requests_.front());
  io_requests_.pop_front();
  return request;
}

void CoordinatorHost::SendOff(const Termination& termination, absl::Duration patience) {
  absl::MutexLock lock(&mutex_);
  // Workers go first, so that none sees a shard vanish and takes it for a failure.
  SendOff(workers_, termination, patience);
  SendOff(shards_, termination, patience);
}

template <typename Tell>
void CoordinatorHost::SendOff(Outboxes<Tell>& outboxes, const Termination& termination,
                              absl::Duration patience) {
  const absl::Status status(termination.status.code(),
                            WithShownPaths(termination.status.message()));
  Tell farewell;
  if (termination.rejoin) {
    farewell.message.mutable_rejoin()->set_reason(
        absl::StrCat("the server says: ", status.message()));
    farewell.message.mutable_rejoin()->set_reload(termination.restart);
  } else {
    *farewell.message.mutable_stop() = ToOutcome(
        WithContext(status, absl::IsCancelled(status) ? "the server says" : "the job failed"));
  }
  outboxes.farewell = farewell;
  for (const auto& [id, outbox] : outboxes.open) Post(*outbox, farewell);
  const auto all_gone = [&] { return outboxes.open.empty(); };
  mutex_.AssertHeld();
  mutex_.AwaitWithTimeout(absl::Condition(&all_gone), patience);
}

bool CoordinatorHost::TrainingHasBegun() {
  absl::MutexLock lock(&mutex_);
  return model_.has_value();
}

std::optional<v1::Description> CoordinatorHost::Model() {
  absl::MutexLock lock(&mutex_);
  return model_;
}

v1::JobStatus CoordinatorHost::Status() {
  absl::MutexLock lock(&mutex_);
  v1::JobStatus status = coordinator_->Status();
  results_.AddTo(status);
  // This coordinator has ended, but the job goes on under the next.
  if (ending_ && ending_->rejoin && StopSignal() == 0) {
    status.set_state(v1::JobStatus::STATE_WAITING);
    status.set_waiting_for("the rollback");
  }
  if (!progress_ || ending_ || status.state() == v1::JobStatus::STATE_WAITING) return status;
  if (const auto rate = progress_->SamplesPerSecond()) status.set_samples_per_second(*rate);
  if (const auto left = progress_->TimeLeft(status.step(), status.epoch())) {
    status.set_seconds_left(absl::ToDoubleSeconds(*left));
  }
  return status;
}

void CoordinatorHost::Tick() {
  absl::MutexLock lock(&mutex_);
  if (logs_) logs_->FlushEvents();
  // The time for which the whole job was suspended, as by Ctrl-Z, counts against no worker.
  const int64_t last = std::exchange(ticked_at_, SteadyNanos());
  now_ += std::min(absl::Nanoseconds(ticked_at_ - last), absl::Seconds(1));
  Execute(coordinator_->OnTick(now_));
}

void CoordinatorHost::RequestModel() {
  absl::MutexLock lock(&mutex_);
  Execute(coordinator_->RequestModel());
}

void CoordinatorHost::OnCheckpointEnded(const absl::Status& status) {
  absl::MutexLock lock(&mutex_);
  Execute(coordinator_->OnCheckpointEnded(status));
}

void CoordinatorHost::StopEarly(Termination termination) {
  absl::MutexLock lock(&mutex_);
  Execute(coordinator_->StopEarly(std::move(termination)));
}

void CoordinatorHost::End(Termination termination) {
  absl::MutexLock lock(&mutex_);
  Execute(coordinator_->End(std::move(termination)));
}

}  // namespace gradsum
