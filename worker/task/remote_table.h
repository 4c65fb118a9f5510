#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include <ATen/core/Tensor.h>

#include "common/base/starting_rows.h"

namespace gradsum {

// What is behind a gradsum Embedding, in either language. Throws.
//
// In the model the table is an empty parameter, its stand-in, which has the table's name, device
// and dtype, says whether it is frozen, and collects its gradient as a full-size sparse tensor.
class RemoteTable {
 public:
  // Takes sorted, distinct ids and gives their rows, all on the CPU.
  using Source = std::function<at::Tensor(const at::Tensor& ids)>;

  // Draws the rows' seed from LibTorch's generator.
  RemoteTable(int64_t rows, int64_t width, std::optional<int64_t> padding_row, double std);

  // Another table that starts as this one does.
  RemoteTable Twin() const;

  int64_t rows() const { return rows_; }
  const StartingRows& start() const { return start_; }

  // As at::embedding.
  at::Tensor LookUp(const at::Tensor& ids, const at::Tensor& stand_in);

  // Takes the place of the starting rows, with no copy.
  void Load(const at::Tensor& weights);
  void Unload() { loaded_.reset(); }
  // Undefined if nothing was loaded.
  const at::Tensor& loaded() const { return loaded_; }

  // Until a source is set, as outside a job, lookups give the starting or loaded rows.
  void ReadFrom(Source source) { source_ = std::move(source); }
  // For errors.
  void set_name(std::string name) { name_ = std::move(name); }

 private:
  std::string Name() const;
  at::Tensor LocalRows(const at::Tensor& ids) const;

  int64_t rows_;
  StartingRows start_;
  at::Tensor loaded_;
  Source source_;
  std::string name_;
  bool guards_stand_in_ = false;
};

}  // namespace gradsum
