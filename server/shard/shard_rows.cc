#include <utility>

#include "common/base/fault_point.h"
#include "common/base/status.h"
#include "server/shard/shard.h"
#include "server/shard/table_store.h"

namespace gradsum {

absl::StatusOr<v1::ServeRowsResponse> Shard::ServeRows(v1::ServeRowsRequest request) {
  if (!tables_) return absl::OutOfRangeError("this shard has no rows");
  FaultPoint("rows");
  if (request.has_fetch()) return tables_->Fetch(request.fetch());
  if (request.has_changes()) return tables_->Changes(request.changes());
  if (request.has_upload()) GRADSUM_RETURN_IF_ERROR(tables_->Upload(request.upload()));
  if (request.has_push()) GRADSUM_RETURN_IF_ERROR(PushRows(std::move(*request.mutable_push())));
  return v1::ServeRowsResponse();
}

absl::Status Shard::PushRows(v1::RowPush push) {
  const v1::PushHeader& header = push.header();
  GRADSUM_RETURN_IF_ERROR(CheckHeader(header));
  GRADSUM_RETURN_IF_ERROR(tables_->Check(push.gradients()));
  const Timeline::Scope span(timeline_, rows_lane_, "sum rows");
  if (backlog_ && header.base() != 0) {
    return Defer(header.attempt(), [&] { return backlog_->Add(header, push.gradients()); });
  }
  GRADSUM_ASSIGN_OR_RETURN(const std::optional<Attempt> attempt, Admit(header, sums_.size()));
  if (!attempt || !tables_->AddShare(header, std::move(*push.mutable_gradients()))) {
    return absl::OkStatus();
  }
  if (clips_ && header.base() != 0) {
    NoteSummed(*attempt);
  } else {
    NoteUpdated(*attempt, sums_.size());
  }
  return absl::OkStatus();
}

}  // namespace gradsum
