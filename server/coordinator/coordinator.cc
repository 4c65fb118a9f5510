#include "server/coordinator/coordinator.h"

#include <utility>

#include "common/base/status.h"
#include "common/step/protocol.h"

namespace gradsum {

Coordinator::Coordinator(v1::Job job, Options options) : job_(std::move(job)), options_(options) {}

Commands Coordinator::OnWorker(MemberId worker, const v1::WorkRequest& request) {
  if (phase_ >= Phase::kSaving) return {};
  const auto seat = roster_.workers.find(worker);
  if (seat == roster_.workers.end()) {
    if (request.has_hello()) Welcome(worker, request.hello());
  } else if (request.has_loaded()) {
    Admit(worker, request.loaded());
  } else if (request.has_failure()) {
    OnWorkerFailure(worker, ToStatus(request.failure()));
  } else if (request.has_leaving()) {
    Dismiss(worker, ToStatus(request.leaving()));
  } else if (request.has_done() && seat->second.state == WorkerSeat::State::kSettingUp) {
    seat->second.state = WorkerSeat::State::kReady;
  } else {
    OnAnswer(worker, request);
  }
  return Flush();
}

Commands Coordinator::OnShard(MemberId shard, const v1::ServeRequest& request) {
  if (phase_ >= Phase::kSaving) return {};
  const auto seat = roster_.shards.find(shard);
  if (seat == roster_.shards.end()) {
    if (request.has_hello()) Welcome(shard, request.hello());
  } else if (request.has_failure()) {
    Stop(WithContext(ToStatus(request.failure()), seat->second.name));
  } else if (request.has_done() && shards_set_up_) {
    seat->second.ready = true;
    SetUpWorkers();
  } else {
    OnAnswer(shard, request);
  }
  return Flush();
}

Commands Coordinator::OnDisconnect(MemberId member) {
  if (phase_ >= Phase::kSaving) return {};
  if (roster_.shards.contains(member)) {
    RemoveShard(member);
  } else if (roster_.workers.contains(member)) {
    Warn(absl::StrCat("lost ", roster_.workers.at(member).name));
    RemoveWorker(member);
  }
  return Flush();
}

Commands Coordinator::End(const absl::Status& status) {
  Stop(status);
  return Flush();
}

v1::WorkResponse& Coordinator::ToWorker(MemberId id) {
  return std::get<TellWorker>(commands_.emplace_back(TellWorker{id})).message;
}

v1::ServeResponse& Coordinator::ToShard(MemberId id) {
  return std::get<TellShard>(commands_.emplace_back(TellShard{id})).message;
}

void Coordinator::Stop(const absl::Status& status) {
  if (std::exchange(phase_, Phase::kEnded) != Phase::kEnded) {
    commands_.emplace_back(JobEnds{status});
  }
}

Commands Coordinator::Flush() {
  Advance();
  return std::exchange(commands_, {});
}

}  // namespace gradsum
