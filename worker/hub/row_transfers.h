#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "common/layout/layout.h"
#include "common/wire/row_link.h"

namespace gradsum {

// Moves the rows of tables between a worker and the shards. Each call blocks until all shards have
// answered. kInvalidArgument means that a step has too many rows.
class RowTransfers {
 public:
  // `links` has one for each shard that has rows, by its index.
  RowTransfers(Layout layout, v1::Schema schema, std::map<int, std::unique_ptr<RowLink>> links);

  bool any() const { return !links_.empty(); }

  absl::Status Connect(absl::Duration timeout);

  absl::Status Upload(uint64_t attempt, v1::RowBlock block);

  // The values, in the order of the ids.
  absl::StatusOr<v1::Rows> Fetch(uint64_t version, const v1::Rows& wanted);

  // Gives `deliver` what the devices' copies of tables lack of `version`.
  absl::Status CatchUp(uint64_t version, const std::function<void(v1::Rows)>& deliver);

  absl::Status Push(const v1::PushHeader& header, const v1::RowGradients& gradients);

  // What has crossed the network, both ways, since the last call.
  int64_t TakeNetworkBytes() { return std::exchange(network_bytes_, 0); }

 private:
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
