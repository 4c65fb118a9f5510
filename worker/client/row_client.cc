#include "worker/client/row_client.h"

#include <deque>
#include <string>

#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "common/protocol/limits.h"

namespace gradsum {

RowClient::RowClient(Layout layout, v1::Schema schema,
                     std::map<int, std::unique_ptr<RowLink>> links)
    : layout_(std::move(layout)), schema_(std::move(schema)), links_(std::move(links)) {
  for (const auto& [shard, link] : links_) {
    for (int table = 0; table < schema_.tables_size(); ++table) {
      if (schema_.tables(table).remote() || layout_.tables()[table].BlocksOn(shard) == 0) continue;
      held_[{shard, table}] = 0;
    }
  }
}

absl::Status RowClient::Connect(absl::Duration timeout) {
  for (const auto& [shard, link] : links_) GRADSUM_RETURN_IF_ERROR(link->Connect(timeout));
  return absl::OkStatus();
}

void RowClient::Serve(RowRequest request, const Emit& emit) {
  absl::Status status;
  RowsArrived answer;
  v1::Rows& rows = *answer.order.mutable_rows();
  if (const auto* fetch = std::get_if<FetchRows>(&request)) {
    answer.rank = fetch->rank;
    absl::StatusOr<v1::Rows> fetched = Fetch(fetch->version, fetch->wanted);
    status = fetched.status();
    if (status.ok()) rows = *std::move(fetched);
  } else if (auto* upload = std::get_if<UploadRows>(&request)) {
    answer.rank = upload->rank;
    status = Upload(upload->attempt, std::move(upload->block));
  } else if (const auto* push = std::get_if<PushRows>(&request)) {
    status = Push(push->header, push->gradients);
  } else {
    status = CatchUp(std::get<CatchUpRows>(request).version, emit);
  }
  const bool answers = status.ok() && answer.rank;
  // The end comes first, since the device may finish its attempt as soon as it has the answer.
  emit(RowsEnded{std::move(status), std::exchange(network_bytes_, 0)});
  if (answers) emit(std::move(answer));
}

absl::Status RowClient::Send(int shard, v1::ServeRowsRequest request) {
  RowLink& link = *links_.at(shard);
  if (link.uses_network()) network_bytes_ += static_cast<int64_t>(request.ByteSizeLong());
  return link.Send(std::move(request));
}

absl::StatusOr<v1::ServeRowsResponse> RowClient::Receive(int shard) {
  RowLink& link = *links_.at(shard);
  GRADSUM_ASSIGN_OR_RETURN(v1::ServeRowsResponse response, link.Receive());
  if (link.uses_network()) network_bytes_ += static_cast<int64_t>(response.ByteSizeLong());
  return response;
}

absl::Status RowClient::CheckSize(int table, int64_t bytes) const {
  if (bytes <= kMaxRowBytes) return absl::OkStatus();
  return BadInput("the table \"", schema_.tables(table).tensor().names(0), "\" brings a step to ",
                  bytes >> 20, " MiB of rows for one shard, but the limit is ", kMaxRowBytes >> 20,
                  " MiB from each worker; lower batch_size, or add workers or shards");
}

absl::Status RowClient::Upload(uint64_t attempt, v1::RowBlock block) {
  const int shard = layout_.placement().ShardOf(block.number());
  v1::ServeRowsRequest request;
  request.mutable_upload()->set_attempt(attempt);
  *request.mutable_upload()->mutable_block() = std::move(block);
  GRADSUM_RETURN_IF_ERROR(links_.at(shard)->Send(std::move(request)));
  return links_.at(shard)->Receive().status();
}

absl::StatusOr<v1::Rows> RowClient::Fetch(uint64_t version, const v1::Rows& wanted) {
  const TableLayout& table = layout_.tables()[wanted.table()];
  std::vector<v1::Rows> parts(layout_.shards());
  for (const int64_t id : wanted.ids()) parts[table.ShardOf(id)].add_ids(id);
  std::map<int, int64_t> expected_bytes;
  for (const auto& [shard, link] : links_) {
    if (parts[shard].ids().empty()) continue;
    expected_bytes[shard] = parts[shard].ids_size() * table.row_bytes();
    GRADSUM_RETURN_IF_ERROR(
        CheckSize(wanted.table(), RowMessageBytes(parts[shard].ids_size(), table.width)));
  }
  for (const auto& [shard, bytes] : expected_bytes) {
    v1::ServeRowsRequest request;
    request.mutable_fetch()->set_version(version);
    parts[shard].set_table(wanted.table());
    *request.mutable_fetch()->mutable_rows() = std::move(parts[shard]);
    GRADSUM_RETURN_IF_ERROR(Send(shard, std::move(request)));
  }
  FaultPoint("fetch");
  for (const auto& [shard, bytes] : expected_bytes) {
    GRADSUM_ASSIGN_OR_RETURN(v1::ServeRowsResponse response, Receive(shard));
    parts[shard] = std::move(*response.mutable_rows());
    if (std::ssize(parts[shard].values()) != bytes) {
      return absl::DataLossError("a shard sent other rows than it was asked for");
    }
  }
  if (expected_bytes.size() == 1) return std::move(parts[expected_bytes.begin()->first]);

  v1::Rows joined;
  std::string& values = *joined.mutable_values();
  values.reserve(wanted.ids_size() * table.row_bytes());
  std::vector<size_t> taken(parts.size());
  for (const int64_t id : wanted.ids()) {
    const int shard = table.ShardOf(id);
    values.append(parts[shard].values(), taken[shard], table.row_bytes());
    taken[shard] += table.row_bytes();
  }
  return joined;
}

absl::Status RowClient::CatchUp(uint64_t version, const Emit& emit) {
  std::deque<std::pair<int, v1::RowChanges>> asked;
  const auto ask = [&](int shard, const v1::RowChanges& changes) {
    asked.emplace_back(shard, changes);
    v1::ServeRowsRequest request;
    *request.mutable_changes() = changes;
    return Send(shard, std::move(request));
  };
  for (const auto& [place, since] : held_) {
    v1::RowChanges changes;
    changes.set_version(version);
    changes.set_table(place.second);
    changes.set_since(since);
    GRADSUM_RETURN_IF_ERROR(ask(place.first, changes));
  }
  for (; !asked.empty(); asked.pop_front()) {
    auto [shard, changes] = asked.front();
    GRADSUM_ASSIGN_OR_RETURN(v1::ServeRowsResponse page, Receive(shard));
    // Later pages may be newer still, which does no harm.
    if (changes.first_row() == 0) held_[{shard, changes.table()}] = page.version();
    if (page.rows().ids().empty()) continue;
    if (page.more()) {
      changes.set_first_row(*page.rows().ids().rbegin() + 1);
      GRADSUM_RETURN_IF_ERROR(ask(shard, changes));
    }
    RowsArrived changed;
    *changed.order.mutable_changed_rows() = std::move(*page.mutable_rows());
    emit(std::move(changed));
  }
  return absl::OkStatus();
}

absl::Status RowClient::Push(const v1::PushHeader& header, const v1::RowGradients& gradients) {
  std::vector<v1::RowGradients> by_shard(layout_.shards());
  std::vector<int64_t> bytes(layout_.shards());
  for (const v1::Rows& rows : gradients.tables()) {
    const TableLayout& table = layout_.tables()[rows.table()];
    std::vector<v1::Rows*> parts;
    for (v1::RowGradients& own : by_shard) {
      parts.push_back(own.add_tables());
      parts.back()->set_table(rows.table());
    }
    for (const int64_t id : rows.ids()) parts[table.ShardOf(id)]->add_ids(id);
    for (int shard = 0; shard < layout_.shards(); ++shard) {
      bytes[shard] += RowMessageBytes(parts[shard]->ids_size(), table.width);
      GRADSUM_RETURN_IF_ERROR(CheckSize(rows.table(), bytes[shard]));
      parts[shard]->mutable_values()->reserve(parts[shard]->ids_size() * table.row_bytes());
    }
    for (int i = 0; i < rows.ids_size(); ++i) {
      parts[table.ShardOf(rows.ids(i))]->mutable_values()->append(
          rows.values(), i * table.row_bytes(), table.row_bytes());
    }
  }
  for (const auto& [shard, link] : links_) {
    v1::ServeRowsRequest request;
    *request.mutable_push()->mutable_header() = header;
    *request.mutable_push()->mutable_gradients() = std::move(by_shard[shard]);
    GRADSUM_RETURN_IF_ERROR(Send(shard, std::move(request)));
    FaultPoint("push_rows");
  }
  for (const auto& [shard, link] : links_) GRADSUM_RETURN_IF_ERROR(Receive(shard).status());
  return absl::OkStatus();
}

}  // namespace gradsum
