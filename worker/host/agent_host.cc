#include "worker/host/agent_host.h"

#include <thread>

#include "common/base/fault_point.h"
#include "common/base/host_name.h"
#include "common/base/log.h"
#include "common/base/periodic.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"
#include "common/base/usable_cpus.h"
#include "common/codec/wire_formats.h"
#include "common/rpc/grpc_shard_link.h"
#include "common/rpc/handover.h"
#include "common/rpc/shared_shard_link.h"
#include "common/tensor/guard.h"
#include "worker/client/parameter_client.h"

namespace gradsum {
namespace {

WorkerAgent::Options AgentOptions(const WorkerOptions& worker, const DevicePool& pool) {
  WorkerAgent::Options options = {.hello = worker.hello};
  options.hello.set_host(HostName());
  for (int rank = 0; rank < pool.size(); ++rank) options.hello.add_devices(pool.Name(rank));
  options.load.mutable_devices()->Assign(pool.devices().begin(), pool.devices().end());
  options.load.set_threads(worker.threads);
  options.load.set_loaders(worker.loaders);
  options.setup.set_bucket_size(worker.bucket_size);
  options.setup.set_barrier(PathOfMemoryFile(pool.barrier().file()));
  options.hello.set_sums_alone(pool.size() == 1 || pool.devices()[0] != kCpu);
  return options;
}

}  // namespace

AgentHost::AgentHost(WorkerOptions options, DevicePool& pool)
    : options_(std::move(options)), pool_(pool), agent_(AgentOptions(options_, pool), *this) {}

void AgentHost::SetStaging(std::shared_ptr<StagingArea> staging) {
  absl::MutexLock lock(&mutex_);
  staging_ = std::move(staging);
}

std::shared_ptr<StagingArea> AgentHost::staging() {
  absl::MutexLock lock(&mutex_);
  return staging_;
}

v1::ExchangeResponse AgentHost::Exchange(v1::ExchangeRequest request,
                                         absl::FunctionRef<bool()> keeps_waiting) {
  const std::shared_ptr<ExchangeLink> link = [this] {
    absl::MutexLock lock(&mutex_);
    return exchange_link_;
  }();
  absl::StatusOr<v1::ExchangeResponse> response = link->Exchange(std::move(request), keeps_waiting);
  if (response.ok()) return *std::move(response);
  pool_.inbox().Push(ShardEvent(ShardFault{response.status()}));
  return {};
}

void AgentHost::AllowExchanges(bool allowed) {
  allowed ? pool_.barrier().Reset() : pool_.barrier().Drop();
}

void AgentHost::Stop() {
  pool_.Dismiss();
  // The client's threads may be waiting for a device.
  if (const std::shared_ptr<StagingArea> area = staging()) area->Abort();
  agent_.Disconnect();
}

WorkerEnding AgentHost::Serve(Attachment attachment,
                              const std::function<void(const WorkerEnding&)>& on_termination) {
  attachment_ = std::move(attachment);
  agent_.Join();
  const std::jthread reader([&] {
    const Termination termination = ReadOrders();
    on_termination(
        {termination, has_trained_, failed_before_commit_, /*can_reattach=*/false, holds_state_});
    pool_.inbox().Push(termination);
  });
  const Periodic watch([this, asked = !options_.leaves_on_signal]() mutable {
    if (StopSignal() != 0 && !std::exchange(asked, true)) {
      LogStatus("leaving the job once the work in hand is done");
      pool_.inbox().Push(AskedToLeave{});
    }
    pool_.Watch(Periodic::kInterval, attachment_.network.peer_timeout * 2 / 3);
  });
  while (true) {
    HandleNextEvent();
    if (const std::optional<WorkerEnding> ending = agent_.ending()) {
      attachment_.coordinator->Close();
      return *ending;
    }
  }
}

bool AgentHost::Detach() {
  const auto can_reattach = [&] { return agent_.ending().value_or(WorkerEnding()).can_reattach; };
  while (can_reattach() && agent_.devices_are_busy()) HandleNextEvent();
  if (!can_reattach()) return false;
  agent_.Disconnect();
  // A shard of the old incarnation must not write into the weights of the new one.
  const std::shared_ptr<SharedMemory> memory = staging()->memory();
  return !memory || AwaitMemoryReturned(memory->fd()).ok();
}

// Passes the coordinator's orders to the inbox, up to the last.
Termination AgentHost::ReadOrders() {
  bool finishing = false;
  for (v1::WorkResponse order; attachment_.coordinator->Read(order);) {
    if (order.has_stop()) return {MarkAsFromServer(ToStatus(order.stop()))};
    if (order.has_rejoin()) {
      return {.status = absl::UnavailableError(order.rejoin().reason()),
              .rejoin = true,
              .restart = order.rejoin().reload()};
    }
    finishing = finishing || order.has_finishing();
    pool_.inbox().Push(std::exchange(order, {}));
  }
  return {absl::UnavailableError(
              absl::StrCat("lost the connection to the server at ", options_.server.ToString())),
          /*rejoin=*/true, finishing};
}

// This is where exceptions on the agent's thread become a Status.
void AgentHost::HandleNextEvent() {
  AgentEvent event = pool_.inbox().Pop().value_or(Termination{absl::InternalError("no inbox")});
  if (const auto* from = std::get_if<FromDevice>(&event); from && from->event.has_spans()) {
    timeline_.Adopt(pool_.Name(from->rank), from->event.spans());
  }
  if (absl::Status status = Guard([&] { agent_.Handle(std::move(event)); }); !status.ok()) {
    agent_.Handle(DeviceFault{std::move(status)});
  }
  has_trained_ = agent_.has_trained();
  failed_before_commit_ = agent_.failed_before_commit();
  holds_state_ = agent_.holds_state();
}

void AgentHost::ToCoordinator(v1::WorkRequest request) {
  if (request.has_report()) {
    FaultPoint("report");
    timeline_.AttachTo(request);
  }
  attachment_.coordinator->Write(request);
}

double AgentHost::EndSpan(const char* name, int64_t begin) {
  timeline_.Add("agent", name, begin);
  return SecondsBetween(begin, SteadyNanos());
}

absl::StatusOr<std::unique_ptr<ShardClient>> AgentHost::Connect(const v1::Job& job,
                                                                const v1::WorkerSetup& setup) {
  GRADSUM_ASSIGN_OR_RETURN(const Layout layout, Layout::Create(setup.partition()));
  if (setup.shards_size() != layout.shards()) {
    return absl::OutOfRangeError("the server named too few or too many shards");
  }
  timeline_.Enable(setup.trace() ? Timeline::Mode::kJoinRuns : Timeline::Mode::kOff);
  ParameterClient::Options client = {
      .layout = layout,
      .buckets = layout.Buckets(options_.bucket_size, pool_.size()),
      .wire = FormatOf(job.wire()),
      .staging = staging(),
      .connect_timeout = options_.connect_timeout,
      .emit = [this](ShardEvent event) { pool_.inbox().Push(std::move(event)); },
      .to_all_devices =
          [this](const v1::DeviceOrder& order) {
            for (int rank = pool_.size() - 1; rank >= 0; --rank) pool_.Send(rank, order);
          }};
  const int connections = options_.connections > 0
                              ? options_.connections
                              : ConnectionsPerShard(layout.shards(), UsableCpus());
  const v1::Schema& schema = setup.partition().schema();

  std::vector<std::unique_ptr<ShardLink>> links;
  std::map<int, std::unique_ptr<RowLink>> row_links;
  for (int shard = 0; shard < layout.shards(); ++shard) {
    const v1::Endpoint& endpoint = setup.shards(shard);
    const bool is_own = endpoint.port() == 0 && options_.link_to_own_shard;
    const ShardContact contact = {Resolve(endpoint, options_.server), attachment_.network,
                                  setup.incarnation()};
    if (layout.HasRowsOn(shard)) {
      row_links[shard] = is_own ? options_.link_to_own_rows() : MakeGrpcRowLink(contact, shard);
    }
    // The last one that the client connects to. The first shares the coordinator's process.
    if (shard == std::max(layout.ShardsWithChunks() - 1, 0)) {
      absl::MutexLock lock(&mutex_);
      exchange_link_ = MakeGrpcExchangeLink(contact, shard);
    }
    if (shard >= layout.ShardsWithChunks()) continue;
    auto link = is_own ? options_.link_to_own_shard()
                       : MakeGrpcShardLink(contact, layout, shard, client.staging, connections);
    if (!is_own && options_.shares_memory) {
      link = MakeSharedShardLink(contact, layout, shard, client.staging->memory(), std::move(link));
    }
    links.push_back(std::move(link));
  }
  return std::make_unique<ParameterClient>(
      std::move(client), std::move(links),
      std::make_unique<RowClient>(layout, schema, std::move(row_links)), timeline_);
}

}  // namespace gradsum
