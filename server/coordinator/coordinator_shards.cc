#include <algorithm>
#include <utility>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/consistency.h"
#include "common/step/agreement.h"
#include "server/coordinator/coordinator.h"

namespace gradsum {
namespace {

bool IsServersOwn(const ShardSeat& shard) { return shard.endpoint.port() == 0; }

std::string NameOfShard(const v1::Endpoint& at) {
  if (at.port() == 0) return "the server's own shard";
  return Printable(
      absl::StrCat("the shard at ", at.host().empty() ? "port " : at.host() + ":", at.port()));
}

}  // namespace

void Coordinator::Welcome(MemberId id, const v1::ShardHello& hello) {
  absl::Status status = CheckProtocol(hello.protocol());
  if (status.ok() && std::ssize(roster_.spares) == kMaxMembers) {
    status = BadInput("a job can have at most ", kMaxMembers, " spare shards");
  }
  if (!status.ok()) {
    Warn(absl::StrCat("refused a shard: ", status.message()));
    *ToShard(id).mutable_stop() = ToOutcome(WithContext(status, "the server refused this shard"));
    return;
  }
  const ShardSeat shard = {.name = NameOfShard(hello.endpoint()), .endpoint = hello.endpoint()};
  roster_.spares[id] = shard;
  if (!IsServersOwn(shard)) Say(absl::StrCat(shard.name, " joined"));
  SeatShards();
  if (roster_.spares.contains(id)) {
    Warn(absl::StrCat(shard.name, " waits as a spare: the job already has the ",
                      Counted(options_.shards, "shard"), " that --shards asks for"));
  } else {
    SayWhoIsMissing();
  }
}

void Coordinator::SeatShards() {
  if (shards_set_up_) return;
  auto others = std::ranges::count_if(roster_.shards,
                                      [](const auto& seat) { return !IsServersOwn(seat.second); });
  for (auto spare = roster_.spares.begin(); spare != roster_.spares.end();) {
    // One seat is kept for the server's own.
    if (IsServersOwn(spare->second) || ++others < options_.shards) {
      roster_.shards.insert(roster_.spares.extract(spare++));
    } else {
      ++spare;
    }
  }
  if (!model_ || std::ssize(roster_.shards) < options_.shards) return;
  shards_set_up_ = true;
  int index = 0;
  for (const auto& [id, shard] : roster_.shards) {
    v1::ShardSetup& setup = *ToShard(id).mutable_setup();
    *setup.mutable_partition() = partition_;
    setup.set_index(index++);
    *setup.mutable_optimizer() = ShardOptimizer(job_);
    setup.set_clips(job_.clip_grad_norm() > 0 && IsSync(job_));
    setup.set_defers(IsAsync(job_));
    setup.set_restores(resume_.has_value());
    setup.set_incarnation(options_.incarnation);
    setup.set_sums_in_order(job_.deterministic());
    setup.set_wire(job_.wire());
    setup.set_trace(options_.trace);
  }
}

v1::WorkerSetup Coordinator::WorkerSetup() const {
  v1::WorkerSetup setup;
  *setup.mutable_partition() = partition_;
  for (const auto& [id, shard] : roster_.shards) *setup.add_shards() = shard.endpoint;
  setup.set_incarnation(options_.incarnation);
  setup.set_trace(options_.trace);
  return setup;
}

void Coordinator::OnShardLeaving(MemberId id) {
  if (shards_set_up_ && roster_.shards.contains(id)) {
    const std::string reason = roster_.shards.at(id).name + " was asked to stop";
    return WindDown({absl::CancelledError(reason), /*rejoin=*/true});
  }
  ToShard(id).mutable_rejoin()->set_reason("it holds nothing");
  RemoveShard(id);
}

void Coordinator::RemoveShard(MemberId id) {
  roster_.spares.erase(id);
  const auto seat = roster_.shards.find(id);
  if (seat == roster_.shards.end()) return;
  const std::string loss = absl::StrCat("lost ", seat->second.name);
  if (shards_set_up_) return Stop({absl::CancelledError(loss), /*rejoin=*/true});
  Warn(loss);
  roster_.shards.erase(seat);
  SeatShards();
  SayWhoIsMissing();
}

}  // namespace gradsum
