#include <cstring>

#include "tests/simulation/worker.h"

namespace gradsum::simulation {

void Worker::UploadRows(uint64_t attempt) {
  for (int block = kDense; block < problem_.parts(); ++block) {
    v1::RowUpload& upload =
        *lanes_[block % lanes_.size()].row_pushes.emplace_back().mutable_upload();
    upload.set_attempt(attempt);
    upload.mutable_block()->set_number(block);
    upload.mutable_block()->set_values(&weights_[block], sizeof(float));
  }
}

void Worker::GetRows(Lane& lane) {
  lane.rows_wanted = false;
  const bool remote = problem_.table == Problem::Table::kRemote;
  v1::ServeRowsRequest request;
  if (remote) {
    request.mutable_fetch()->set_version(assignment_.base());
    for (int row = 0; row < kRows; ++row) {
      if (&lanes_[(kDense + row) % lanes_.size()] != &lane) continue;
      request.mutable_fetch()->mutable_rows()->add_ids(row);
    }
  } else {
    request.mutable_changes()->set_version(assignment_.base());
    request.mutable_changes()->set_since(lane.rows_held);
  }
  const absl::StatusOr<v1::ServeRowsResponse> response = lane.shard->ServeRows(request);
  Require(response.status());
  lane.rows_held = response->version();
  const char* value = response->rows().values().data();
  for (const int64_t row : (remote ? request.fetch().rows() : response->rows()).ids()) {
    std::memcpy(&weights_[kDense + row], value, sizeof(float));
    value += sizeof(float);
  }
}

void Worker::PushRows(const v1::PushHeader& header, const Weights& gradient) {
  for (Lane& lane : lanes_) {
    if (!lane.shard->layout().HasRowsOn(lane.shard->index())) continue;
    v1::RowPush& push = *lane.row_pushes.emplace_back().mutable_push();
    *push.mutable_header() = header;
    for (int block = kDense; block < problem_.parts(); ++block) {
      if (&lanes_[block % lanes_.size()] != &lane || gradient[block] == 0) continue;
      v1::Rows& rows = *push.mutable_gradients()->add_tables();
      rows.add_ids(block - kDense);
      rows.set_values(&gradient[block], sizeof(float));
    }
  }
}

}  // namespace gradsum::simulation
