#include "worker/task/remote_table.h"

#include <cmath>
#include <limits>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_unique.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randint.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "common/base/input_error.h"
#include "common/layout/layout.h"
#include "worker/task/gather_rows.h"

namespace gradsum {
namespace {

// `ids` are sorted and distinct.
void AddGradient(const at::Tensor& stand_in, int64_t rows, int64_t padding_row, at::Tensor ids,
                 at::Tensor values) {
  if (padding_row >= 0) {
    const at::Tensor others = ids.ne(padding_row).nonzero().view({-1});
    ids = ids.index_select(0, others);
    values = values.index_select(0, others.to(values.device()));
  }
  const at::Tensor gradient =
      at::_sparse_coo_tensor_unsafe(ids.to(values.device()).unsqueeze(0), values,
                                    {rows, values.size(1)}, values.options().layout(at::kSparse),
                                    /*is_coalesced=*/true);
  at::Tensor& sum = stand_in.mutable_grad();
  sum = sum.defined() ? sum.add(gradient) : gradient;
}

}  // namespace

RemoteTable::RemoteTable(int64_t rows, int64_t width, std::optional<int64_t> padding_row,
                         double std)
    : rows_(rows), start_{.width = width, .std = std} {
  if (rows < 1 || width < 1 || width > Layout::kMaxChunkSize) {
    throw InputError(absl::StrCat("an Embedding can't have ", rows, " rows of ", width,
                                  "; it needs at least one row, of 1 to ", Layout::kMaxChunkSize));
  }
  if (!std::isfinite(std) || std < 0) {
    throw InputError(absl::StrCat("an Embedding's std can't be ", std));
  }
  if (padding_row) {
    if (*padding_row < -rows || *padding_row >= rows) {
      throw InputError(
          absl::StrCat("padding_idx is ", *padding_row, ", but the Embedding has ", rows, " rows"));
    }
    start_.padding_row = *padding_row + (*padding_row < 0 ? rows : 0);
  }
  start_.seed = at::randint(std::numeric_limits<int64_t>::max(), {}, at::kLong).item<int64_t>();
}

RemoteTable RemoteTable::Twin() const {
  if (source_) throw InputError(Name() + " is on the shards, and can't be copied during training");
  RemoteTable twin = *this;
  twin.guards_stand_in_ = false;
  return twin;
}

std::string RemoteTable::Name() const {
  return name_.empty() ? "the Embedding" : absl::StrCat("the table \"", name_, "\"");
}

void RemoteTable::Load(const at::Tensor& weights) {
  if (weights.sizes() != at::IntArrayRef({rows_, start_.width})) {
    throw InputError(absl::StrCat(Name(), " is [", rows_, ", ", start_.width,
                                  "], so it can't load weights of [",
                                  absl::StrJoin(weights.sizes(), ", "), "]"));
  }
  loaded_ = weights.detach().cpu();
}

at::Tensor RemoteTable::LocalRows(const at::Tensor& ids) const {
  if (loaded_.defined()) return loaded_.index_select(0, ids);
  at::Tensor rows = at::empty({ids.size(0), start_.width}, at::kFloat);
  for (int64_t i = 0; i < ids.size(0); ++i) {
    start_.Fill(ids.const_data_ptr<int64_t>()[i],
                rows.mutable_data_ptr<float>() + i * start_.width);
  }
  return rows;
}

at::Tensor RemoteTable::LookUp(const at::Tensor& ids, const at::Tensor& stand_in) {
  if (ids.scalar_type() != at::kLong && ids.scalar_type() != at::kInt) {
    throw InputError(
        absl::StrCat(Name(), " takes ids of int64 or int32, not ", toString(ids.scalar_type())));
  }
  const auto [on_device, places] = at::_unique(ids, /*sorted=*/true, /*return_inverse=*/true);
  const at::Tensor distinct = on_device.to(at::kCPU, at::kLong);
  if (const int64_t count = distinct.size(0); count > 0) {
    const auto* sorted = distinct.const_data_ptr<int64_t>();
    if (const int64_t id = sorted[sorted[0] < 0 ? 0 : count - 1]; id < 0 || id >= rows_) {
      throw InputError(absl::StrCat("id ", id, " is out of range for ", Name(),
                                    ", whose ids go from 0 to ", rows_ - 1));
    }
  }
  const at::Tensor rows = (source_ ? source_(distinct) : LocalRows(distinct))
                              .to(stand_in.device(), stand_in.scalar_type());
  if (at::GradMode::is_enabled() && stand_in.requires_grad()) {
    if (!std::exchange(guards_stand_in_, true)) {
      stand_in.register_hook([name = Name()](const at::Tensor& /*gradient*/) {
        throw InputError("the loss depends on all of " + name + ", as a penalty on every " +
                         "parameter does, but only looked-up rows can get a gradient. Leave it " +
                         "out, and penalise those rows instead");
      });
    }
    rows.set_requires_grad(true);
    rows.register_hook([stand_in, distinct, count = rows_,
                        padding_row = start_.padding_row](const at::Tensor& values) {
      if (values.defined()) AddGradient(stand_in, count, padding_row, distinct, values.detach());
    });
  }
  return GatherRows(rows, places.to(rows.device()));
}

}  // namespace gradsum
