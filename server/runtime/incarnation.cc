#include "server/runtime/incarnation.h"

#include <cstring>
#include <utility>

#include <absl/time/clock.h>

#include "common/base/durable_file.h"
#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"
#include "common/rpc/grpc_shard_link.h"
#include "common/tensor/compute_threads.h"
#include "server/checkpoint/model_file.h"
#include "server/checkpoint/stored_snapshot.h"
#include "server/consistency/choose_policy.h"
#include "server/shard/local_shard_link.h"

namespace gradsum {
namespace {

// A member that is gone is no reason to give up.
Termination TerminationFor(const absl::Status& status) {
  if (!absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status)) return {status};
  return {absl::CancelledError(absl::StrCat("lost a shard or a worker: ", status.message())),
          /*rejoin=*/true};
}

// Whether `status` is trouble with the disk, as opposed to a shard or the weights.
bool MayPass(const absl::Status& status) {
  return !status.ok() && !TerminationFor(status).rejoin && !absl::IsAborted(status) &&
         !absl::IsDataLoss(status) && !absl::IsInvalidArgument(status);
}

absl::Status FetchBlock(RowLink& link, uint64_t version, const Layout& layout, int64_t block,
                        ChunkSink& sink) {
  v1::ServeRowsRequest request;
  request.mutable_fetch()->set_version(version);
  v1::Rows& rows = *request.mutable_fetch()->mutable_rows();
  rows.set_table(layout.TableOf(block));
  const TableLayout& table = layout.tables()[rows.table()];
  for (int64_t row = table.FirstRowOf(block); row < table.EndRowOf(block); ++row) rows.add_ids(row);
  GRADSUM_RETURN_IF_ERROR(link.Send(std::move(request)));
  GRADSUM_ASSIGN_OR_RETURN(const v1::ServeRowsResponse response, link.Receive());
  const std::string& values = response.rows().values();
  const MutableBytes place = sink.PlaceFor(block);
  if (values.size() != place.size()) {
    return absl::DataLossError("a shard sent too few or many rows");
  }
  std::memcpy(place.data(), values.data(), place.size());
  return sink.Filled(block);
}

}  // namespace

Incarnation::Incarnation(ServerOptions options, RunFolder& folder, std::shared_ptr<TraceFile> trace,
                         std::optional<StoredCheckpoint> resume)
    : options_(std::move(options)),
      folder_(folder),
      resume_(std::move(resume)),
      host_(
          std::make_unique<Coordinator>(options_.job, options_.coordinator,
                                        ChooseConsistencyPolicy(options_.job), resume_),
          [this](const TrainingBegins& begins) { return folder_.RewindTo(begins, options_.job); },
          std::move(trace)),
      shard_thread_([this, stream = to_shard_.OtherEnd()]() mutable {
        shard_.Run(std::move(stream), v1::ShardHello());
      }),
      serving_thread_([this] {
        if (v1::ServeRequest hello; to_shard_.Read(hello)) host_.ServeShard(to_shard_, hello);
      }) {}

Incarnation::~Incarnation() {
  host_.End({absl::InternalError("the server stopped")});
  to_shard_.Close();
}

Termination Incarnation::Run() {
  KeepOperationsOnThisThread();
  while (true) {
    const std::variant<IoRequest, Termination> next = host_.AwaitIoRequest();
    if (const auto* termination = std::get_if<Termination>(&next)) {
      if (const absl::Status logged = host_.FlushLog(); !logged.ok() && !termination->status.ok()) {
        LogWarning(absl::StrCat("metrics.jsonl lacks its last records: ", logged.message()));
      }
      return *termination;
    }
    folder_.Follow();
    const auto& request = std::get<IoRequest>(next);
    if (const auto* write = std::get_if<WriteCheckpoint>(&request)) {
      host_.OnCheckpointEnded(Write(*write));
    } else if (const auto* restore = std::get_if<RestoreShards>(&request)) {
      if (const absl::Status status = Restore(*restore); !status.ok()) {
        host_.End(TerminationFor(status));
      }
    } else if (std::holds_alternative<RestoreWorkers>(request) && resume_) {
      host_.disk().Send(
          [&](auto known_hashes) { return OpenStoredSnapshot(*resume_, known_hashes); });
    } else if (const auto* prune = std::get_if<PruneCheckpoints>(&request)) {
      folder_.checkpoints().Prune(prune->position, prune->keep);
    } else {
      host_.End(TerminationFor(Finish(request)));
    }
  }
}

absl::Status Incarnation::Finish(const IoRequest& request) {
  const auto* from_shards = std::get_if<SaveModel>(&request);
  const bool is_only_copy = from_shards != nullptr && from_shards->is_only_copy;
  absl::Status status = Save(request);
  if (is_only_copy && MayPass(status)) {
    LogWarning(absl::StrCat(status.message(), ". No checkpoint has the final weights, so the job ",
                            "holds them and keeps trying"));
  }
  while (is_only_copy && MayPass(status)) {
    if (StopSignal() != 0) {
      return WithContext(StoppedBySignal(), "the final weights were not written");
    }
    absl::SleepFor(absl::Seconds(1));
    folder_.Follow();
    status = Save(request);
  }
  if (MayPass(status)) {
    return {status.code(), absl::StrCat(status.message(), ". The last checkpoint has the final ",
                                        "weights, so mend that and run the same command again")};
  }
  GRADSUM_RETURN_IF_ERROR(status);
  LogInfo(absl::StrCat("wrote ", folder_.model_path().string()));
  const absl::Status logged = host_.FlushLog();
  if (logged.ok()) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("the model is whole, but metrics.jsonl lacks records: ", logged.message()));
}

std::vector<std::optional<StateLink>> Incarnation::LinksTo(const v1::WorkerSetup& setup) const {
  std::vector<std::optional<StateLink>> links(setup.shards_size());
  for (int i = 0; i < setup.shards_size(); ++i) {
    if (setup.shards(i).port() == 0) continue;
    links[i].emplace(options_.ContactFor(setup.shards(i), setup.incarnation()));
  }
  return links;
}

absl::Status Incarnation::Restore(const RestoreShards& request) {
  if (!resume_) return absl::InternalError("there is no checkpoint to restore");
  const auto links = LinksTo(request.setup);
  return CheckpointStore::ReadChunks(
      *resume_, ShardedState::Of(options_.job, request.setup.partition()),
      [&](int64_t chunk, v1::ChunkState state) {
        const std::optional<StateLink>& link =
            links[Placement(request.setup.shards_size()).ShardOf(chunk)];
        return link ? link->Write(request.version, chunk, std::move(state))
                    : shard()->Restore(request.version, chunk, state);
      });
}

absl::Status Incarnation::Write(const WriteCheckpoint& request) {
  std::error_code ignored;
  // A resumed run won't log these steps again, so sync the log. A failure must not stop the write.
  if (host_.FlushLog().ok() && std::filesystem::is_regular_file(folder_.metrics_path(), ignored)) {
    Sync(folder_.metrics_path()).IgnoreError();
  }
  const auto links = LinksTo(request.setup);
  const auto read = [&](int64_t chunk) {
    const std::optional<StateLink>& link =
        links[Placement(request.setup.shards_size()).ShardOf(chunk)];
    return link ? link->Read(request.version, chunk) : shard()->ReadHeld(request.version, chunk);
  };
  const v1::Partition& partition = request.setup.partition();
  const auto write = [&](const WriteCheckpoint& whole, SnapshotSource* snapshot) -> absl::Status {
    GRADSUM_ASSIGN_OR_RETURN(const std::filesystem::path path,
                             folder_.checkpoints().Write(whole.checkpoint, whole.untrained,
                                                         ShardedState::Of(options_.job, partition),
                                                         read, whole.options, snapshot));
    LogInfo(absl::StrCat("saved ", path.string()));
    return absl::OkStatus();
  };
  if (!partition.sums_only()) return write(request, nullptr);
  return ReceiveSnapshot(partition.schema(), [&](UntrainedBytes untrained, SnapshotSource& rest) {
    WriteCheckpoint whole = request;
    whole.untrained = std::move(untrained);
    for (const uint64_t hash : rest.header().untrained_hashes()) {
      whole.options.unchanged.push_back(hash != 0);
    }
    *whole.checkpoint.mutable_attributes() = rest.header().attributes();
    whole.checkpoint.set_task_state(rest.header().task_state());
    return write(whole, &rest);
  });
}

absl::Status Incarnation::ReceiveSnapshot(
    const v1::Schema& schema,
    const std::function<absl::Status(UntrainedBytes, SnapshotSource&)>& use) {
  return host_.disk().Receive([&](SnapshotSource& snapshot) -> absl::Status {
    GRADSUM_ASSIGN_OR_RETURN(UntrainedBytes untrained, untrained_.Read(schema, snapshot));
    return use(std::move(untrained), snapshot);
  });
}

absl::Status Incarnation::Save(const IoRequest& request) {
  if (std::holds_alternative<SaveModelFromCheckpoint>(request) && resume_) {
    return WriteModelFile(folder_.model_path(), *resume_);
  }
  const auto& save = std::get<SaveModel>(request);
  const v1::Partition& partition = save.setup.partition();
  const auto write = [&](const UntrainedBytes& untrained, SnapshotSource* snapshot) {
    const auto from_shards = [&](const Layout& layout, ChunkSink& sink) {
      if (snapshot == nullptr) GRADSUM_RETURN_IF_ERROR(Pull(save, layout, sink));
      return FetchTables(save, layout, sink);
    };
    return WriteModelFile(folder_.model_path(), partition, from_shards, untrained, save.steps,
                          snapshot);
  };
  if (!partition.sums_only()) return write(save.untrained, nullptr);
  absl::Status status;
  // Each try that is cancelled has cost the job a worker.
  do {
    host_.RequestModel();
    status =
        ReceiveSnapshot(partition.schema(), [&](UntrainedBytes untrained, SnapshotSource& rest) {
          for (const v1::StateChange& change : save.changes) {
            if (change.data().empty() || !change.attribute().empty()) continue;
            untrained[change.tensor()] = std::make_shared<const std::string>(change.data());
          }
          return write(untrained, &rest);
        });
  } while (absl::IsCancelled(status));
  return status;
}

absl::Status Incarnation::Pull(const SaveModel& request, const Layout& layout, ChunkSink& sink) {
  for (int index = 0; index < layout.ShardsWithChunks(); ++index) {
    const v1::Endpoint& endpoint = request.setup.shards(index);
    const std::unique_ptr<ShardLink> link =
        endpoint.port() == 0
            ? MakeLocalShardLink(shard())
            : MakeGrpcShardLink(options_.ContactFor(endpoint, request.setup.incarnation()), layout,
                                index, nullptr);
    GRADSUM_RETURN_IF_ERROR(link->Connect(options_.network.peer_timeout));
    GRADSUM_ASSIGN_OR_RETURN(const bool whole,
                             link->Pull(request.version, v1::PullRequest::FORM_MASTER, sink));
    if (!whole) {
      return absl::UnavailableError(absl::StrCat("shard ", index, " lacks the final weights"));
    }
  }
  return absl::OkStatus();
}

absl::Status Incarnation::FetchTables(const SaveModel& request, const Layout& layout,
                                      ChunkSink& sink) {
  for (int index = 0; index < layout.shards(); ++index) {
    if (!layout.HasRowsOn(index)) continue;
    const v1::Endpoint& endpoint = request.setup.shards(index);
    const std::unique_ptr<RowLink> link =
        endpoint.port() == 0
            ? MakeLocalRowLink(shard())
            : MakeGrpcRowLink(options_.ContactFor(endpoint, request.setup.incarnation()), index);
    GRADSUM_RETURN_IF_ERROR(link->Connect(options_.network.peer_timeout));
    for (int64_t block = layout.chunks(); block < layout.parts(); ++block) {
      if (layout.placement().ShardOf(block) != index) continue;
      GRADSUM_RETURN_IF_ERROR(FetchBlock(*link, request.version, layout, block, sink));
    }
  }
  return absl::OkStatus();
}

}  // namespace gradsum
