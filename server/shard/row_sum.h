#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include <absl/types/span.h>

#include "common/layout/layout.h"

namespace gradsum {

// The gradient of the tables that got one, with each row once.
struct RowSum {
  struct OfTable {
    std::vector<int64_t> ids;
    std::vector<float> values;
  };
  std::map<int, OfTable> tables;
  double squared_norm = 0;
};

// Adds in the order given. The rows must fit their tables.
RowSum SumRows(const Layout& layout, absl::Span<const v1::RowGradients> shares);

}  // namespace gradsum
