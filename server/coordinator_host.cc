#include "server/coordinator_host.h"

#include <iostream>
#include <thread>
#include <utility>

#include <absl/time/clock.h>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/step/protocol.h"

namespace gradsum {
namespace {

// How long members get to read their last message and hang up.
constexpr absl::Duration kFarewell = absl::Seconds(10);

template <typename Out>
void Post(const std::map<MemberId, BlockingQueue<Out>*>& outboxes, MemberId id, Out message) {
  if (const auto found = outboxes.find(id); found != outboxes.end()) {
    found->second->Push(std::move(message));
  }
}

}  // namespace

CoordinatorHost::CoordinatorHost(v1::Job job, Coordinator::Options options)
    : coordinator_(std::move(job), options) {}

void CoordinatorHost::Open(MetricsLog log) {
  absl::MutexLock lock(&mutex_);
  log_ = std::move(log);
}

void CoordinatorHost::ServeWorker(MessageStream<v1::WorkRequest, v1::WorkResponse>& stream) {
  if (v1::WorkRequest first; stream.Read(first)) {
    Serve(stream, std::move(first), workers_, &Coordinator::OnWorker);
  }
}

void CoordinatorHost::ServeShard(MessageStream<v1::ServeRequest, v1::ServeResponse>& stream,
                                 v1::ServeRequest first) {
  Serve(stream, std::move(first), shards_, &Coordinator::OnShard);
}

template <typename In, typename Out>
void CoordinatorHost::Serve(MessageStream<In, Out>& stream, In message, Outboxes<Out>& outboxes,
                            Commands (Coordinator::*handle)(MemberId, const In&)) {
  BlockingQueue<Out> outbox;
  MemberId id = 0;
  {
    const auto open = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return log_ || ending_; };
    absl::MutexLock lock(&mutex_, absl::Condition(&open));
    id = ++last_member_;
    outboxes.open[id] = &outbox;
    if (outboxes.farewell) outbox.Push(*outboxes.farewell);
  }
  const std::jthread writer([&] {
    while (const std::optional<Out> message = outbox.Pop()) stream.Write(*message);
  });
  do {
    absl::MutexLock lock(&mutex_);
    Execute((coordinator_.*handle)(id, message));
  } while (stream.Read(message));
  stream.Close();
  outbox.Close();
  absl::MutexLock lock(&mutex_);
  outboxes.open.erase(id);
  Execute(coordinator_.OnDisconnect(id));
}

void CoordinatorHost::Execute(Commands commands) {
  for (Command& command : commands) {
    if (auto* to_worker = std::get_if<TellWorker>(&command)) {
      Post(workers_.open, to_worker->worker, std::move(to_worker->message));
    } else if (auto* to_shard = std::get_if<TellShard>(&command)) {
      Post(shards_.open, to_shard->shard, std::move(to_shard->message));
    } else if (const auto* notice = std::get_if<Notice>(&command)) {
      (notice->warning ? LogWarning : LogInfo)(notice->text);
    } else if (const auto* begins = std::get_if<TrainingBegins>(&command)) {
      progress_.emplace(std::cout,
                        Progress::Options{begins->total_steps, begins->total_epochs, StdoutColumns},
                        absl::Now());
    } else if (const auto* record = std::get_if<Record>(&command)) {
      if (const absl::Status status = Log(*record); !status.ok()) Execute(coordinator_.End(status));
    } else if (auto* save = std::get_if<SaveModel>(&command)) {
      save_ = std::move(*save);
    } else {
      ending_ = std::get<JobEnds>(command).status;
    }
  }
}

absl::Status CoordinatorHost::Log(const Record& record) {
  const absl::Time now = absl::Now();
  if (progress_) progress_->Show(record, now);
  return log_ ? log_->Append(record, now) : absl::OkStatus();
}

absl::Status CoordinatorHost::RunToEnd(const Saver& save) {
  std::optional<SaveModel> to_save;
  const KeptStore* kept = nullptr;
  {
    const auto trained = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return save_ || ending_; };
    absl::MutexLock lock(&mutex_, absl::Condition(&trained));
    if (progress_) progress_->Clear();
    if (!ending_) to_save = save_;
    kept = &coordinator_.kept();
  }
  if (to_save) End(save(*to_save, *kept));

  absl::MutexLock lock(&mutex_);
  absl::Status status = ending_.value_or(absl::OkStatus());
  // Workers go first, so that none sees a shard vanish and takes it for a failure.
  SendOff(workers_, status);
  SendOff(shards_, status);
  return status;
}

template <typename Out>
void CoordinatorHost::SendOff(Outboxes<Out>& outboxes, const absl::Status& status) {
  Out farewell;
  *farewell.mutable_stop() = ToOutcome(WithContext(status, "the job failed"));
  outboxes.farewell = farewell;
  for (const auto& [id, outbox] : outboxes.open) outbox->Push(farewell);
  const auto all_gone = [&] { return outboxes.open.empty(); };
  mutex_.AssertHeld();
  mutex_.AwaitWithTimeout(absl::Condition(&all_gone), kFarewell);
}

bool CoordinatorHost::TrainingHasBegun() {
  absl::MutexLock lock(&mutex_);
  return progress_.has_value();
}

void CoordinatorHost::End(const absl::Status& status) {
  absl::MutexLock lock(&mutex_);
  Execute(coordinator_.End(status));
}

}  // namespace gradsum
