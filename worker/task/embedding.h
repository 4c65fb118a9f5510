#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include <ATen/ops/empty.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include "worker/task/remote_table.h"

namespace gradsum {

// An embedding whose table lives only on the shards. See docs/embeddings.md.
class EmbeddingImpl : public torch::nn::Module {
 public:
  EmbeddingImpl(int64_t num_embeddings, int64_t embedding_dim,
                std::optional<int64_t> padding_idx = std::nullopt, double std = 1)
      : table_(std::make_shared<RemoteTable>(num_embeddings, embedding_dim, padding_idx, std)),
        stand_in_(register_parameter("weight", at::empty({0}))) {}

  // NOLINTNEXTLINE(readability-identifier-naming): the name that LibTorch's containers call.
  at::Tensor forward(const at::Tensor& ids) { return table_->LookUp(ids, stand_in_); }

  const std::shared_ptr<RemoteTable>& table() const { return table_; }

 private:
  std::shared_ptr<RemoteTable> table_;
  at::Tensor stand_in_;
};

TORCH_MODULE(Embedding);

}  // namespace gradsum
