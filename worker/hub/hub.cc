#include "worker/hub/hub.h"

#include <utility>

#include "common/base/host_name.h"
#include "common/base/log.h"
#include "common/base/periodic.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"
#include "common/job/consistency.h"
#include "common/step/agreement.h"
#include "common/step/protocol.h"
#include "common/step/wire_formats.h"
#include "common/tensor/guard.h"
#include "common/wire/grpc_shard_link.h"
#include "common/wire/shared_shard_link.h"

namespace gradsum {

Hub::Hub(HubOptions options, std::unique_ptr<WorkStream> coordinator, Team& team,
         std::function<void(const Parting&)> on_parting)
    : options_(std::move(options)), coordinator_(std::move(coordinator)), team_(team) {
  reader_ = std::jthread([this, on_parting = std::move(on_parting)] {
    const Parting parting = ReadOrders();
    on_parting(parting);
    team_.inbox().Push(parting);
  });
}

Parting Hub::ReadOrders() {
  bool finishing = false;
  for (v1::WorkResponse order; coordinator_->Read(order);) {
    if (order.has_stop()) return {MarkAsFromServer(ToStatus(order.stop()))};
    if (order.has_rejoin()) return {absl::UnavailableError(order.rejoin().reason()), true};
    finishing = finishing || order.has_finishing();
    team_.inbox().Push(std::exchange(order, {}));
  }
  return {absl::UnavailableError(
              absl::StrCat("lost the connection to the server at ", options_.server.ToString())),
          /*rejoin=*/true, finishing};
}

Hub::~Hub() {
  coordinator_->Close();
  team_.Dismiss();
}

Parting Hub::Run() {
  v1::WorkRequest request;
  v1::WorkerHello& hello = *request.mutable_hello() = options_.hello;
  hello.set_protocol(kProtocolVersion);
  hello.set_host(HostName());
  if (options_.root) hello.set_root(options_.root->string());
  for (int rank = 0; rank < team_.size(); ++rank) hello.add_devices(team_.Name(rank));
  coordinator_->Write(request);

  const Periodic watch([this, asked = !options_.leaves_on_signal]() mutable {
    if (StopSignal() != 0 && !std::exchange(asked, true)) team_.inbox().Push(AskedToLeave{});
    team_.Watch(Periodic::kInterval, options_.network.peer_timeout * 2 / 3);
  });
  const absl::Status status = Serve();
  if (!ending_) {
    troubled_ = true;
    // The coordinator has the last word: the job may be over, which would explain a lost shard.
    *(task_failed_ ? request.mutable_failure() : request.mutable_trouble()) = ToOutcome(status);
    coordinator_->Write(request);
  }
  while (!ending_) Pump().IgnoreError();
  return *ending_;
}

absl::Status Hub::Serve() {
  while (true) {
    while (orders_.empty()) GRADSUM_RETURN_IF_ERROR(Pump().status());
    v1::WorkResponse order = std::move(orders_.front());
    orders_.pop_front();
    GRADSUM_RETURN_IF_ERROR(Obey(std::move(order)));
  }
}

absl::Status Hub::Obey(v1::WorkResponse order) {
  if (order.has_job()) return Load(order.job());
  if (order.has_setup() && !transfers_) return SetUp(order.setup());
  if (!transfers_) return absl::OkStatus();
  if (order.has_upload()) return Upload(order.upload().attempt());
  if (order.has_assignment()) return Work(order.assignment());
  if (order.has_score()) return Score(order.score().attempt());
  v1::DeviceOrder passed_on;
  if (order.has_piece()) {
    *passed_on.mutable_piece() = std::move(*order.mutable_piece());
    team_.SendToAll(passed_on);
  } else if (order.has_predictions()) {
    *passed_on.mutable_predictions() = std::move(*order.mutable_predictions());
    team_.Send(0, passed_on);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<FromDevice>> Hub::Pump() {
  HubEvent event = team_.inbox().Pop().value_or(Parting{absl::InternalError("no inbox")});
  if (auto* answer = std::get_if<FromDevice>(&event)) {
    if (answer->event.has_spans()) timeline_.Adopt(team_.Name(answer->rank), answer->event.spans());
    if (!answer->event.has_failure()) return std::move(*answer);
    task_failed_ = true;
    return WithContext(ToStatus(answer->event.failure()), team_.Name(answer->rank));
  }
  if (const auto* trouble = std::get_if<Trouble>(&event)) return trouble->status;
  if (const auto* pull = std::get_if<PullAdvanced>(&event); pull && pull->version == pulling_) {
    staged_ = pull->size;
    LoadEarly();
  }
  if (const auto* pulled = std::get_if<PullEnded>(&event)) pulled_ = *pulled;
  if (auto* port = std::get_if<std::shared_ptr<GroupPort>>(&event)) port_ = std::move(*port);
  if (std::holds_alternative<LinkConnected>(event)) ++links_connected_;
  if (std::holds_alternative<AskedToLeave>(event)) {
    LogStatus("leaving the job once the work in hand is done");
    v1::WorkRequest request;
    request.mutable_leave();
    coordinator_->Write(request);
  }
  if (auto* parting = std::get_if<Parting>(&event)) ending_ = std::move(*parting);
  if (auto* order = std::get_if<v1::WorkResponse>(&event)) orders_.push_back(std::move(*order));
  if (ending_) return absl::AbortedError("the worker is stopping");
  return std::nullopt;
}

absl::StatusOr<std::vector<v1::DeviceEvent>> Hub::Ask(
    const std::function<v1::DeviceOrder(int)>& order) {
  for (int rank = 0; rank < team_.size(); ++rank) team_.Send(rank, order(rank));
  std::vector<v1::DeviceEvent> answers(team_.size());
  for (int awaited = team_.size(), building = team_.size(); awaited > 0;) {
    GRADSUM_ASSIGN_OR_RETURN(std::optional<FromDevice> answer, Pump());
    if (!answer) continue;
    if (answer->event.has_progress()) {
      v1::WorkRequest request;
      request.mutable_progress();
      if (--building == 0) coordinator_->Write(request);
      continue;
    }
    answers[answer->rank] = std::move(answer->event);
    --awaited;
  }
  return answers;
}

absl::Status Hub::Load(v1::Job job) {
  job_ = job;
  wire_ = FormatOf(job.wire());
  if (options_.root) job.set_folder(options_.root->string());
  const auto order = [&](int rank) {
    v1::DeviceOrder load;
    *load.mutable_load()->mutable_job() = job;
    load.mutable_load()->mutable_devices()->Assign(team_.devices().begin(), team_.devices().end());
    load.mutable_load()->set_threads(options_.threads);
    load.mutable_load()->set_loaders(options_.loaders);
    load.mutable_load()->set_rank(rank);
    return load;
  };
  GRADSUM_ASSIGN_OR_RETURN(const std::vector<v1::DeviceEvent> answers, Ask(order));
  rendezvous_ = answers[0].loaded().rendezvous();

  v1::WorkRequest request;
  v1::Description& worker = *request.mutable_loaded() = answers[0].loaded().description();
  for (int rank = 1; rank < team_.size(); ++rank) {
    const v1::Description& device = answers[rank].loaded().description();
    GRADSUM_RETURN_IF_ERROR(WithContext(CheckAgreement(worker, device), team_.Name(rank)));
    for (int i = 0; i < worker.kept_hashes_size(); ++i) {
      if (device.kept_hashes(i) != worker.kept_hashes(i)) worker.set_kept_hashes(i, 0);
    }
  }
  coordinator_->Write(request);
  return absl::OkStatus();
}

absl::Status Hub::SetUp(const v1::WorkerSetup& setup) {
  GRADSUM_ASSIGN_OR_RETURN(const Layout layout, Layout::Create(setup.partition()));
  if (setup.shards_size() != layout.shards()) {
    return absl::OutOfRangeError("the server named too few or too many shards");
  }
  v1::DeviceOrder order;
  *order.mutable_setup()->mutable_partition() = setup.partition();
  order.mutable_setup()->set_bucket_size(options_.bucket_size);
  order.mutable_setup()->set_rendezvous(rendezvous_);
  order.mutable_setup()->set_shard_on_device(options_.shard_on_device);
  order.mutable_setup()->set_trace(setup.trace());
  if (setup.trace()) timeline_.Enable(Timeline::Mode::kJoinRuns);
  GRADSUM_RETURN_IF_ERROR(Ask([&](int /*rank*/) { return order; }).status());

  const std::vector<Extent> buckets = layout.Buckets(options_.bucket_size);
  if (IsLocal(job_)) {
    GRADSUM_RETURN_IF_ERROR(Guard([&] {
      local_ = MakeLocalReplica(job_, setup.partition().schema(), layout, buckets, port_);
    }));
    port_ = local_->port();
    local_schema_ = setup.partition().schema();
  }
  GRADSUM_RETURN_IF_ERROR(ConnectRows(setup, layout));

  std::vector<std::unique_ptr<ShardLink>> links;
  links.reserve(layout.ShardsWithChunks());
  for (int shard = 0; shard < layout.ShardsWithChunks(); ++shard) {
    links.push_back(LinkTo(setup, layout, shard));
  }
  // Before the first assignment, so that a shard that is out of reach holds up no step.
  transfers_ = std::make_unique<Transfers>(layout, buckets, wire_, port_, std::move(links),
                                           options_.connect_timeout, team_.inbox(), timeline_);
  while (links_connected_ < layout.ShardsWithChunks()) GRADSUM_RETURN_IF_ERROR(Pump().status());
  v1::WorkRequest request;
  request.mutable_done();
  coordinator_->Write(request);
  return absl::OkStatus();
}

std::unique_ptr<ShardLink> Hub::LinkTo(const v1::WorkerSetup& setup, const Layout& layout,
                                       int shard) const {
  const v1::Endpoint& endpoint = setup.shards(shard);
  if (endpoint.port() == 0 && options_.link_to_own_shard) return options_.link_to_own_shard();
  const ShardContact contact = {Resolve(endpoint, options_.server), options_.network,
                                setup.incarnation()};
  std::unique_ptr<ShardLink> remote = MakeGrpcShardLink(contact, layout, shard, port_);
  if (!options_.shares_memory) return remote;
  return MakeSharedShardLink(contact, layout, shard, port_->memory(), std::move(remote));
}

absl::Status Hub::ConnectRows(const v1::WorkerSetup& setup, const Layout& layout) {
  std::map<int, std::unique_ptr<RowLink>> links;
  for (int shard = 0; shard < layout.shards(); ++shard) {
    if (!layout.HasRowsOn(shard)) continue;
    const v1::Endpoint& endpoint = setup.shards(shard);
    links[shard] = endpoint.port() == 0 && options_.link_to_own_rows
                       ? options_.link_to_own_rows()
                       : MakeGrpcRowLink({Resolve(endpoint, options_.server), options_.network,
                                          setup.incarnation()},
                                         shard);
  }
  rows_ = std::make_unique<RowTransfers>(layout, setup.partition().schema(), std::move(links));
  return rows_->Connect(options_.connect_timeout);
}

}  // namespace gradsum
