#pragma once

#include <ATen/core/Tensor.h>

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

}  // namespace gradsum
