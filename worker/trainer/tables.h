#pragma once

#include <functional>
#include <vector>

#include "common/layout/layout.h"
#include "gradsum/v1/job.pb.h"
#include "worker/model/replica.h"
#include "worker/task/remote_table.h"

namespace gradsum {

// Makes a table's rows stay as they were first read. Throws.
class RowCache {
 public:
  // As `source` itself, which is asked only for the ids that are new.
  at::Tensor Read(const at::Tensor& ids, const RemoteTable::Source& source);

 private:
  // Sorted.
  at::Tensor ids_;
  at::Tensor rows_;
};

// Connects a model's tables with the rows that travel, as Reducer does its other parameters.
// Throws.
class Tables {
 public:
  // Gives the values of the rows that it is asked for.
  using Fetch = std::function<v1::Rows(v1::Rows)>;

  // Remote tables are read through `fetch` for as long as this lives. `replica` must outlive it.
  Tables(const Replica& replica, const v1::Optimizer& optimizer, const Layout& layout, Fetch fetch);
  Tables(const Tables&) = delete;
  Tables& operator=(const Tables&) = delete;
  ~Tables();

  // Gives `send` each block that the shards can't make from a seed.
  void Upload(const std::function<void(v1::RowBlock)>& send) const;

  // Lets go of what there was to upload. With `rows_may_change`, as the shards take other workers'
  // steps, a row is read only once until the next call, so that all passes see the same model.
  void BeginAttempt(bool rows_may_change);

  // Writes to the device's copy.
  void Receive(const v1::Rows& rows) const;

  void ClearGradients() const;
  // Those of all passes, divided by `loss_scale`.
  v1::RowGradients TakeGradients(double loss_scale) const;

 private:
  const std::vector<Workload::Entry>& tables_;
  const std::vector<TableLayout> layouts_;
  const Fetch fetch_;
  std::vector<bool> needs_sparse_;
  // One for each table, or none.
  std::vector<RowCache> caches_;
};

}  // namespace gradsum
