#include <algorithm>
#include <utility>

#include <absl/strings/str_join.h>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/parameter_groups.h"
#include "common/layout/layout.h"
#include "common/step/agreement.h"
#include "common/step/protocol.h"
#include "server/coordinator/coordinator.h"

namespace gradsum {
namespace {

using State = WorkerSeat::State;

absl::Status CheckProtocol(int protocol) {
  if (protocol == kProtocolVersion) return absl::OkStatus();
  return BadInput("it speaks protocol version ", protocol, ", but the server speaks ",
                  kProtocolVersion, "; run the same gradsum release everywhere");
}

}  // namespace

void Coordinator::Welcome(MemberId id, const v1::WorkerHello& hello) {
  WorkerSeat& worker = roster_.workers[id];
  worker.name = Printable(absl::StrCat("worker ", ++workers_seen_, " (", hello.host(), ": ",
                                       absl::StrJoin(hello.devices(), ", "), ")"));
  worker.host = hello.host();
  worker.devices = hello.devices_size();
  if (const absl::Status status = CheckProtocol(hello.protocol()); !status.ok()) {
    return Dismiss(id, status);
  }
  if (worker.devices == 0) return Dismiss(id, BadInput("it has no device"));
  *ToWorker(id).mutable_job() = job_;
  Say(absl::StrCat(worker.name, " joined"));
  SayWhoIsAwaited();
}

void Coordinator::Welcome(MemberId id, const v1::ShardHello& hello) {
  absl::Status status = CheckProtocol(hello.protocol());
  if (status.ok() && std::ssize(roster_.shards) == options_.shards) {
    status = BadInput("the job already has the ", Counted(options_.shards, "shard"),
                      " that its server's --shards asks for");
  }
  if (!status.ok()) {
    Warn(absl::StrCat("refused a shard: ", status.message()));
    *ToShard(id).mutable_stop() = ToOutcome(WithContext(status, "the server refused this shard"));
    return;
  }
  const v1::Endpoint& at = hello.endpoint();
  ShardSeat& shard = roster_.shards[id];
  shard.endpoint = at;
  if (at.port() == 0) {
    shard.name = "the server's own shard";
  } else {
    shard.name = Printable(
        absl::StrCat("the shard at ", at.host().empty() ? "port " : at.host() + ":", at.port()));
    Say(absl::StrCat(shard.name, " joined"));
  }
  SayWhoIsAwaited();
  SetUpShards();
}

void Coordinator::Admit(MemberId id, const v1::Description& description) {
  WorkerSeat& worker = roster_.workers.at(id);
  if (worker.state != State::kLoading) return;
  if (!model_) {
    if (const absl::Status status = AdoptModel(description); !status.ok()) {
      return OnWorkerFailure(id, status);
    }
  } else if (const absl::Status status = CheckAgreement(*model_, description); !status.ok()) {
    return Dismiss(id, status);
  }
  worker.description = description;
  worker.state = State::kLoaded;
  SetUpShards();
  SetUpWorkers();
}

absl::Status Coordinator::AdoptModel(const v1::Description& description) {
  GRADSUM_ASSIGN_OR_RETURN(plan_, Plan::Create(job_, description.train().size()));
  GRADSUM_ASSIGN_OR_RETURN(
      partition_, PartitionEvenly(description.schema(), options_.shards, options_.max_chunk_size));
  shards_in_use_ = Layout::Create(partition_)->ShardsInUse();
  evaluation_size_ = description.eval().size();
  model_ = description;
  for (const std::string& warning : description.warnings()) Warn(warning);
  if (job_.schedule().warmup_steps() > plan_.total_steps()) {
    Warn(absl::StrCat("schedule.warmup_steps is ", job_.schedule().warmup_steps(),
                      ", but the job has only ", Counted(plan_.total_steps(), "step")));
  }
  for (const std::string& glob : UnusedGroups(job_.optimizer(), description.schema())) {
    Warn(absl::StrCat("the optimizer group \"", glob, "\" gets no parameter; names look like \"",
                      description.schema().parameters(0).names(0), "\", and the first match wins"));
  }
  return absl::OkStatus();
}

void Coordinator::SetUpShards() {
  if (shards_set_up_ || !model_ || std::ssize(roster_.shards) < options_.shards) return;
  shards_set_up_ = true;
  int index = 0;
  for (const auto& [id, shard] : roster_.shards) {
    v1::ShardSetup& setup = *ToShard(id).mutable_setup();
    *setup.mutable_partition() = partition_;
    setup.set_index(index++);
    *setup.mutable_optimizer() = job_.optimizer();
    setup.set_clips(job_.clip_grad_norm() > 0);
  }
}

void Coordinator::SetUpWorkers() {
  if (!roster_.ShardsReady()) return;
  for (auto& [id, worker] : roster_.workers) {
    if (worker.state != State::kLoaded) continue;
    worker.state = State::kSettingUp;
    *ToWorker(id).mutable_setup() = WorkerSetup();
  }
}

v1::WorkerSetup Coordinator::WorkerSetup() const {
  v1::WorkerSetup setup;
  *setup.mutable_partition() = partition_;
  for (const auto& [id, shard] : roster_.shards) *setup.add_shards() = shard.endpoint;
  return setup;
}

void Coordinator::OnWorkerFailure(MemberId id, const absl::Status& status) {
  const WorkerSeat& worker = roster_.workers.at(id);
  // A worker that can't load may only lack a file on its host, so the job goes on if another
  // worker has loaded or still might. A failure on samples would recur wherever they went.
  const bool others_may_do =
      model_.has_value() || roster_.workers.size() > 1 || workers_seen_ < options_.min_workers;
  if (worker.state != State::kReady && others_may_do) return Dismiss(id, status);
  Stop(WithContext(status, worker.name));
}

void Coordinator::Dismiss(MemberId id, const absl::Status& reason) {
  Warn(absl::StrCat("going on without ", roster_.workers.at(id).name, ": ", reason.message()));
  *ToWorker(id).mutable_stop() = ToOutcome(WithContext(reason, "this worker can't take part"));
  RemoveWorker(id);
}

void Coordinator::RemoveWorker(MemberId id) {
  roster_.workers.erase(id);
  if (attempt_ && attempt_->Involves(id)) DropAttempt();
  SayWhoIsAwaited();
}

void Coordinator::RemoveShard(MemberId id) {
  const std::string name = roster_.shards.at(id).name;
  if (shards_set_up_) {
    return Stop(absl::UnavailableError(absl::StrCat("lost ", name, ", and its weights with it")));
  }
  Warn(absl::StrCat("lost ", name));
  roster_.shards.erase(id);
  SayWhoIsAwaited();
}

void Coordinator::SayWhoIsAwaited() {
  const int64_t shards = options_.shards - std::ssize(roster_.shards);
  const int64_t workers =
      (phase_ == Phase::kGathering ? options_.min_workers : 1) - std::ssize(roster_.workers);
  std::vector<std::string> awaited;
  // The server's own shard is never long in coming.
  if (shards > 0 && !roster_.shards.empty()) awaited.push_back(Counted(shards, "more shard"));
  if (workers > 0) {
    awaited.push_back(Counted(workers, roster_.workers.empty() ? "worker" : "more worker"));
  }
  if (!awaited.empty()) Say(absl::StrCat("waiting for ", absl::StrJoin(awaited, " and ")));
}

}  // namespace gradsum
