#include "server/shard/row_sum.h"

#include <absl/container/flat_hash_map.h>

namespace gradsum {
namespace {

RowSum::OfTable Sum(const std::vector<const v1::Rows*>& parts, int64_t width) {
  size_t most = 0;
  for (const v1::Rows* rows : parts) most += rows->ids_size();
  RowSum::OfTable sum;
  sum.values.reserve(most * width);
  absl::flat_hash_map<int64_t, size_t> places(most);
  for (const v1::Rows* rows : parts) {
    const auto* values = reinterpret_cast<const float*>(rows->values().data());
    for (const int64_t id : rows->ids()) {
      if (const auto [place, is_new] = places.try_emplace(id, sum.values.size()); is_new) {
        sum.ids.push_back(id);
        sum.values.insert(sum.values.end(), values, values + width);
      } else {
        float* total = &sum.values[place->second];
        for (int64_t i = 0; i < width; ++i) total[i] += values[i];
      }
      values += width;
    }
  }
  return sum;
}

double SquaredNorm(const std::vector<float>& values) {
  const float* first = values.data();
  const size_t count = values.size();
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < count; ++i) sum += static_cast<double>(first[i]) * first[i];
  return sum;
}

}  // namespace

RowSum SumRows(const Layout& layout, absl::Span<const v1::RowGradients> shares) {
  std::map<int, std::vector<const v1::Rows*>> by_table;
  for (const v1::RowGradients& share : shares) {
    for (const v1::Rows& rows : share.tables()) by_table[rows.table()].push_back(&rows);
  }
  RowSum sum;
  for (const auto& [table, parts] : by_table) {
    sum.tables[table] = Sum(parts, layout.tables()[table].width);
    sum.squared_norm += SquaredNorm(sum.tables[table].values);
  }
  return sum;
}

}  // namespace gradsum
