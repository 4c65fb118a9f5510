#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <utility>

#include "common/layout/layout.h"
#include "common/rpc/row_link.h"
#include "worker/agent/events.h"
#include "worker/agent/worker_io.h"

namespace gradsum {

// Moves the rows of tables between a worker and the shards. Each call blocks until all shards have
// answered. One thread at a time.
class RowClient {
 public:
  using Emit = std::function<void(ShardEvent)>;

  // `links` has one for each shard that has rows, by its index.
  RowClient(Layout layout, v1::Schema schema, std::map<int, std::unique_ptr<RowLink>> links);

  absl::Status Connect(absl::Duration timeout);
  void Serve(RowRequest request, const Emit& emit);

 private:
  absl::Status Upload(uint64_t attempt, v1::RowBlock block);
  // The values, in the order of the ids.
  absl::StatusOr<v1::Rows> Fetch(uint64_t version, const v1::Rows& wanted);
  absl::Status CatchUp(uint64_t version, const Emit& emit);
  absl::Status Push(const v1::PushHeader& header, const v1::RowGradients& gradients);

  absl::Status Send(int shard, v1::ServeRowsRequest request);
  absl::StatusOr<v1::ServeRowsResponse> Receive(int shard);
  absl::Status CheckSize(int table, int64_t bytes) const;

  const Layout layout_;
  const v1::Schema schema_;
  const std::map<int, std::unique_ptr<RowLink>> links_;
  // By shard and table, for those that the devices have copies of: the version that they hold.
  std::map<std::pair<int, int>, uint64_t> held_;
  int64_t network_bytes_ = 0;
};

}  // namespace gradsum
