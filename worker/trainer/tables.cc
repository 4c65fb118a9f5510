#include "worker/trainer/tables.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/isin.h>
#include <ATen/ops/searchsorted.h>

#include "common/base/input_error.h"
#include "common/config/parameter_groups.h"
#include "common/protocol/limits.h"

namespace gradsum {
namespace {

void SetIds(v1::Rows& rows, const at::Tensor& ids) {
  const at::Tensor on_host = ids.cpu().contiguous();
  const auto* first = on_host.const_data_ptr<int64_t>();
  rows.mutable_ids()->Assign(first, first + on_host.numel());
}

std::string AsFloatBytes(const at::Tensor& values) {
  if (values.numel() == 0) return {};
  const at::Tensor floats = values.detach().to(at::kCPU, at::kFloat).contiguous();
  return {static_cast<const char*>(floats.const_data_ptr()), floats.nbytes()};
}

// With no copy.
at::Tensor AsMatrix(std::string values, int64_t rows, const TableLayout& table) {
  if (std::ssize(values) != rows * table.row_bytes()) {
    throw std::out_of_range("a shard sent rows that don't fit their table");
  }
  const auto owner = std::make_shared<std::string>(std::move(values));
  return at::from_blob(owner->data(), {rows, table.width}, [owner](void* /*data*/) {}, at::kFloat);
}

}  // namespace

at::Tensor RowCache::Read(const at::Tensor& ids, const RemoteTable::Source& source) {
  if (!ids_.defined()) {
    rows_ = source(ids);
    ids_ = ids;
    return rows_.detach();
  }
  const at::Tensor missing =
      ids.masked_select(at::isin(ids, ids_, /*assume_unique=*/true, /*invert=*/true));
  if (missing.numel() > 0) {
    const auto [sorted, order] = at::cat({ids_, missing}).sort();
    rows_ = at::cat({rows_, source(missing)}).index_select(0, order);
    ids_ = sorted;
  }
  return rows_.index_select(0, at::searchsorted(ids_, ids));
}

Tables::Tables(const Replica& replica, const v1::Optimizer& optimizer, const Layout& layout,
               Fetch fetch)
    : tables_(replica.tables()), layouts_(layout.tables()), fetch_(std::move(fetch)) {
  for (int i = 0; i < std::ssize(tables_); ++i) {
    needs_sparse_.push_back(RuleFor(optimizer, replica.schema().tables(i).tensor()).algorithm ==
                            v1::ALGORITHM_SPARSE_ADAM);
    if (!tables_[i].remote) continue;
    const RemoteTable::Source from_shards = [this, i](const at::Tensor& ids) {
      v1::Rows wanted;
      wanted.set_table(i);
      SetIds(wanted, ids);
      return AsMatrix(std::move(*fetch_(std::move(wanted)).mutable_values()), ids.size(0),
                      layouts_[i]);
    };
    tables_[i].remote->ReadFrom([this, i, from_shards](const at::Tensor& ids) {
      return caches_.empty() ? from_shards(ids) : caches_[i].Read(ids, from_shards);
    });
  }
}

Tables::~Tables() {
  for (const Workload::Entry& table : tables_) {
    if (table.remote) table.remote->ReadFrom(nullptr);
  }
}

void Tables::Upload(const std::function<void(v1::RowBlock)>& send) const {
  for (size_t i = 0; i < tables_.size(); ++i) {
    const at::Tensor& weights = tables_[i].remote ? tables_[i].remote->loaded() : tables_[i].tensor;
    if (!weights.defined()) continue;
    const TableLayout& table = layouts_[i];
    for (int64_t number = table.first_block; number < table.end_block(); ++number) {
      v1::RowBlock block;
      block.set_number(number);
      block.set_values(AsFloatBytes(
          weights.detach().slice(0, table.FirstRowOf(number), table.EndRowOf(number))));
      send(std::move(block));
    }
  }
}

void Tables::BeginAttempt(bool rows_may_change) {
  for (const Workload::Entry& table : tables_) {
    if (table.remote) table.remote->Unload();
  }
  caches_.assign(rows_may_change ? tables_.size() : 0, {});
}

void Tables::Receive(const v1::Rows& rows) const {
  const at::Tensor& weights = tables_.at(rows.table()).tensor;
  const TableLayout& table = layouts_[rows.table()];
  if (std::ssize(rows.values()) != rows.ids_size() * table.row_bytes() ||
      std::ranges::any_of(rows.ids(), [&](int64_t id) { return id < 0 || id >= table.rows; })) {
    throw std::out_of_range("a shard sent rows that don't fit their table");
  }
  // On a CPU, index_copy_ goes element by element.
  if (weights.is_cpu() && weights.scalar_type() == at::kFloat && weights.is_contiguous()) {
    auto* first = weights.mutable_data_ptr<float>();
    for (int i = 0; i < rows.ids_size(); ++i) {
      std::memcpy(first + rows.ids(i) * table.width, &rows.values()[i * table.row_bytes()],
                  table.row_bytes());
    }
    return;
  }
  const at::Tensor ids =
      at::from_blob(const_cast<int64_t*>(rows.ids().data()), {rows.ids_size()}, at::kLong);
  const at::Tensor values = AsMatrix(rows.values(), rows.ids_size(), table);
  const at::NoGradGuard no_grad;
  weights.index_copy_(0, ids.to(weights.device()),
                      values.to(weights.device(), weights.scalar_type()));
}

void Tables::ClearGradients() const {
  for (const Workload::Entry& table : tables_) table.tensor.mutable_grad().reset();
}

v1::RowGradients Tables::TakeGradients(double loss_scale) const {
  const at::NoGradGuard no_grad;
  v1::RowGradients gradients;
  for (int i = 0; i < std::ssize(tables_); ++i) {
    at::Tensor gradient = std::exchange(tables_[i].tensor.mutable_grad(), at::Tensor());
    if (!gradient.defined()) continue;
    v1::Rows& rows = *gradients.add_tables();
    rows.set_table(i);
    gradient = gradient.to(at::kFloat);
    if (gradient.is_sparse()) {
      gradient = gradient.coalesce();
      SetIds(rows, gradient._indices()[0]);
      gradient = gradient._values();
    } else if (needs_sparse_[i]) {
      throw InputError("\"" + tables_[i].name + "\" got a dense gradient, which sparse_adam " +
                       "can't take: the step uses that weight outside its embedding too");
    } else if (RowMessageBytes(layouts_[i].rows, layouts_[i].width) >
               kMaxRowBytes * layouts_[i].placement.shards()) {
      throw InputError("\"" + tables_[i].name + "\" got a dense gradient, which is too large to " +
                       "send by rows: the step uses that weight outside its embedding too. Give " +
                       "the embedding sparse=False");
    } else {
      SetIds(rows, at::arange(gradient.size(0), at::kLong));
    }
    rows.set_values(AsFloatBytes(loss_scale == 1 ? gradient : gradient.div(loss_scale)));
  }
  return gradients;
}

}  // namespace gradsum
