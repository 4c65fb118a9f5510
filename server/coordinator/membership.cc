#include "server/coordinator/membership.h"

#include <algorithm>
#include <array>
#include <tuple>

#include <absl/strings/str_join.h>
#include <google/protobuf/util/message_differencer.h>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/config/consistency.h"
#include "common/protocol/agreement.h"

namespace gradsum {
namespace {

using State = WorkerInfo::State;

absl::Status CheckHello(const v1::WorkerHello& hello, const v1::Job& job) {
  GRADSUM_RETURN_IF_ERROR(CheckProtocol(hello.protocol()));
  v1::WorkRequest request;
  *request.mutable_hello() = hello;
  GRADSUM_RETURN_IF_ERROR(CheckLimits(request));
  if (hello.devices().empty()) return BadInput("it has no device");
  if (hello.max_samples() > 0 &&
      hello.max_samples() < std::min(job.group_size(), job.batch_size())) {
    return BadInput("its --max-samples is ", hello.max_samples(), ", but a group is one pass and ",
                    "group_size is ", job.group_size());
  }
  return absl::OkStatus();
}

// A worker that has trained no longer has the starting weights, and it wouldn't see changed files.
// Nor can a snapshot take back all that the steps of another lineage have done.
bool MayKeepLoaded(const v1::WorkerHello& hello, const v1::Job& job, const RunState& run) {
  const RunIdentity& identity = run.options.identity;
  v1::Job loaded = hello.loaded_job();
  loaded.set_resumes(!hello.has_state() || job.resumes());
  if (!google::protobuf::util::MessageDifferencer::Equals(loaded, job)) return false;
  if (!hello.has_state()) return identity.allowed_changes.empty();
  const auto may_have_changed = [&](const char* file) {
    return !identity.earlier && identity.allowed_changes.contains(file);
  };
  return run.lineage.Covers(hello.state().id()) &&
         std::ranges::none_of(std::array{"task", "data", "eval", "init"}, may_have_changed);
}

bool IsServersOwn(const ShardInfo& shard) { return shard.endpoint.port() == 0; }

std::string NameOfShard(const v1::Endpoint& at) {
  if (at.port() == 0) return "the server's own shard";
  return Printable(
      absl::StrCat("the shard at ", at.host().empty() ? "port " : at.host() + ":", at.port()));
}

}  // namespace

void Membership::AddWorker(MemberId id, const v1::WorkerHello& hello) {
  v1::Job job = run_.JobAsRun();
  job.set_resumes(run_.resume.has_value());
  if (hello.has_loaded_job() && !MayKeepLoaded(hello, job, run_)) {
    v1::Rejoin& rejoin = *run_.out.Add(TellWorker{id}).message.mutable_rejoin();
    rejoin.set_reason(hello.has_state() ? "the job goes on from another state than this worker's"
                      : run_.resume     ? "the job has changed, so the task must be loaded again"
                                        : "the task must be loaded again for its starting weights");
    return rejoin.set_reload(true);
  }
  const std::string place = absl::StrCat(hello.host(), ": ", absl::StrJoin(hello.devices(), ", "));
  WorkerInfo& worker = workers[id];
  worker.number = ++workers_seen_;
  worker.name =
      absl::StrCat("worker ", worker.number, " (", Printable(place.substr(0, kMaxNameBytes)), ")");
  if (const absl::Status status = CheckHello(hello, job); !status.ok()) return Dismiss(id, status);
  if (std::ssize(workers) > kMaxMembers) {
    return Dismiss(id, BadInput("a job can have at most ", kMaxMembers, " workers"));
  }
  worker.host = hello.host();
  worker.sums_alone = hello.sums_alone();
  if (hello.has_loaded_job() && hello.has_state()) worker.offer = hello.state();
  worker.has_other_root = !hello.root().empty() && hello.root() != job.folder();
  for (const std::string& name : hello.devices()) {
    worker.devices.push_back({.name = Printable(name), .max_samples = hello.max_samples()});
  }
  restarted_ = restarted_ || hello.rejoining();
  // The wait for the first worker was no stall.
  if (!run_.model && workers.size() == 1) run_.moved_at = run_.now;
  *ToWorker(id).mutable_job() = std::move(job);
  run_.out.Say(absl::StrCat(worker.name, hello.rejoining() ? " rejoined" : " joined"));
  run_.out.PassOnWarnings(worker.name + ": ", hello.warnings());
  SayWhoIsMissing();
}

void Membership::AddShard(MemberId id, const v1::ShardHello& hello) {
  absl::Status status = CheckProtocol(hello.protocol());
  if (status.ok() && std::ssize(spares) == kMaxMembers) {
    status = BadInput("a job can have at most ", kMaxMembers, " spare shards");
  }
  if (!status.ok()) {
    run_.out.Warn(absl::StrCat("refused a shard: ", status.message()));
    *run_.out.ToShard(id).mutable_stop() =
        ToOutcome(WithContext(status, "the server refused this shard"));
    return;
  }
  const ShardInfo shard = {.name = NameOfShard(hello.endpoint()), .endpoint = hello.endpoint()};
  spares[id] = shard;
  if (!IsServersOwn(shard)) run_.out.Say(absl::StrCat(shard.name, " joined"));
  PromoteSpares();
  if (!spares.contains(id)) return SayWhoIsMissing();
  run_.out.Warn(absl::StrCat(shard.name, " waits as a spare: the job already has the ",
                             Counted(run_.options.shards, "shard"), " that --shards asks for"));
}

void Membership::PromoteSpares() {
  if (shards_set_up_) return;
  auto others =
      std::ranges::count_if(shards, [](const auto& one) { return !IsServersOwn(one.second); });
  for (auto spare = spares.begin(); spare != spares.end();) {
    // One place is reserved for the server's own shard.
    if (IsServersOwn(spare->second) || ++others < run_.options.shards) {
      shards.insert(spares.extract(spare++));
    } else {
      ++spare;
    }
  }
}

void Membership::SetUp() {
  if (!shards_set_up_ && run_.model && std::ssize(shards) == run_.options.shards) SetUpShards();
  if (!ShardsReady()) return;
  for (auto& [id, worker] : workers) {
    if (worker.state != State::kLoaded) continue;
    worker.state = State::kSettingUp;
    *ToWorker(id).mutable_setup() = WorkerSetup();
  }
}

void Membership::SetUpShards() {
  shards_set_up_ = true;
  int index = 0;
  for (const auto& [id, shard] : shards) {
    v1::ShardSetup& setup = *run_.out.ToShard(id).mutable_setup() = shard_setup_;
    *setup.mutable_partition() = run_.partition;
    setup.set_index(index++);
    // Devices that run the optimizer clip by themselves, all but the tables' rows.
    if (run_.updates_on_devices() && run_.partition.schema().tables().empty()) {
      setup.set_clips(false);
    }
    *setup.mutable_optimizer() = ShardOptimizer(run_.job);
    setup.set_restores(run_.resume.has_value());
    setup.set_incarnation(run_.options.incarnation);
    setup.set_sums_in_order(run_.job.deterministic());
    setup.set_wire(run_.job.wire());
    setup.set_trace(run_.options.trace);
  }
}

v1::WorkerSetup Membership::WorkerSetup() const {
  v1::WorkerSetup setup;
  *setup.mutable_partition() = run_.partition;
  for (const auto& [id, shard] : shards) *setup.add_shards() = shard.endpoint;
  setup.set_incarnation(run_.options.incarnation);
  setup.set_trace(run_.options.trace);
  return setup;
}

void Membership::OnFailure(MemberId worker, const absl::Status& status) {
  WorkerInfo& info = workers.at(worker);
  const bool is_ready = info.state == State::kReady;
  if (!info.failure.ok()) return;
  info.failure = status;
  // A worker that can't load may only lack a file on its host, so the job goes on if another
  // worker has loaded or still might. A failure on samples would recur wherever they went.
  const bool others_may_load = run_.model.has_value() || workers.size() > 1 ||
                               workers_seen_ < run_.options.min_workers || run_.options.restarted;
  if (!is_ready && others_may_load) return Dismiss(worker, status);
  // A failure that may be the host's gets another worker's try, once for each step.
  const bool another_can_try = run_.options.others_may_join || workers.size() > 1;
  if (is_ready && absl::IsAborted(status) && another_can_try &&
      std::exchange(host_blamed_at_, run_.steps) != run_.steps) {
    return info.holds_state ? NoteLeaving(worker) : Dismiss(worker, status);
  }
  run_.RequestStop({WithContext(status, workers.at(worker).name)});
}

void Membership::Dismiss(MemberId worker, const absl::Status& reason) {
  run_.out.Warn(absl::StrCat("going on without ", workers.at(worker).name, ": ", reason.message()));
  if (absl::IsUnavailable(reason)) {
    ToWorker(worker).mutable_rejoin()->set_reason(std::string(reason.message()));
  } else {
    *ToWorker(worker).mutable_stop() =
        ToOutcome(WithContext(reason, "this worker can't take part"));
  }
  RemoveWorker(worker);
}

void Membership::RemoveWorker(MemberId id) {
  workers.erase(id);
  on_worker_removed_(id);
  SayWhoIsMissing();
}

void Membership::RemoveShard(MemberId id) {
  spares.erase(id);
  const auto shard = shards.extract(id);
  if (!shard) return;
  run_.out.Warn(absl::StrCat("lost ", shard.mapped().name));
  PromoteSpares();
  SayWhoIsMissing();
}

void Membership::ReleaseLeavingWorkers(absl::FunctionRef<bool(MemberId)> is_busy) {
  if (!std::exchange(anyone_leaving_, false)) return;
  for (auto next = workers.begin(); next != workers.end();) {
    const auto& [id, worker] = *next++;
    if (!worker.leaving) continue;
    if (is_busy(id)) {
      anyone_leaving_ = true;
      continue;
    }
    if (!worker.failure.ok()) {
      Dismiss(id, absl::Status(worker.failure));
      continue;
    }
    run_.out.Say(absl::StrCat(worker.name, " left"));
    ToWorker(id).mutable_stop();
    RemoveWorker(id);
  }
}

v1::WorkResponse& Membership::ToWorker(MemberId id) {
  workers.at(id).active_at = run_.now;
  return run_.out.Add(TellWorker{id}).message;
}

std::vector<MemberId> Membership::ReadyWorkers() const {
  std::vector<std::tuple<size_t, absl::string_view, MemberId>> ready;
  for (const auto& [id, worker] : workers) {
    if (worker.state != State::kReady || worker.leaving) continue;
    ready.emplace_back(worker.devices.size(), worker.host, id);
  }
  std::ranges::sort(ready);
  std::vector<MemberId> ids;
  ids.reserve(ready.size());
  for (const auto& [devices, host, id] : ready) ids.push_back(id);
  return ids;
}

MemberId Membership::Leader() const {
  for (const auto& [id, worker] : workers) {
    const bool takes_steps = run_.updates_on_devices()
                                 ? worker.holds_state
                                 : worker.state == State::kReady && !worker.leaving;
    if (takes_steps) return id;
  }
  return 0;
}

std::vector<DeviceStats*> Membership::DevicesOf(const std::vector<MemberId>& members) {
  std::vector<DeviceStats*> devices;
  for (const MemberId id : members) {
    for (DeviceStats& device : workers.at(id).devices) devices.push_back(&device);
  }
  return devices;
}

bool Membership::ShardsReady() const {
  return shards_set_up_ &&
         std::ranges::all_of(shards, [](const auto& shard) { return shard.second.ready; });
}

std::vector<MemberId> Membership::ShardsInUse() const {
  std::vector<MemberId> ids;
  for (const auto& [id, shard] : shards) {
    if (std::ssize(ids) < run_.shards_in_use) ids.push_back(id);
  }
  return ids;
}

std::string Membership::NamesOf(const std::vector<MemberId>& members) const {
  constexpr size_t kMostNamed = 8;
  std::vector<std::string> names;
  for (const MemberId id : members) {
    if (names.size() == kMostNamed) {
      names.push_back(absl::StrCat("and ", members.size() - kMostNamed, " more"));
      break;
    }
    names.push_back(workers.contains(id) ? workers.at(id).name : shards.at(id).name);
  }
  return absl::StrJoin(names, ", ");
}

std::string Membership::WhoIsMissing() const {
  const bool gathering = run_.phase == RunState::Phase::kGathering;
  const int64_t more_shards = run_.options.shards - std::ssize(shards);
  const int64_t more_workers = (gathering ? run_.options.min_workers : 1) - std::ssize(workers);
  std::vector<std::string> awaited;
  // The server's own shard is never long in coming.
  if (more_shards > 0 && !shards.empty()) awaited.push_back(Counted(more_shards, "more shard"));
  if (more_workers > 0) {
    awaited.push_back(Counted(more_workers, workers.empty() ? "worker" : "more worker"));
  }
  return absl::StrJoin(awaited, " and ");
}

void Membership::SayWhoIsMissing() {
  // Until the first tick, the server itself is still starting.
  if (run_.stopping || run_.now == absl::ZeroDuration() || run_.phase >= RunState::Phase::kSaving) {
    return;
  }
  if (const std::string who = WhoIsMissing(); !who.empty()) run_.out.Say("waiting for " + who);
}

}  // namespace gradsum
