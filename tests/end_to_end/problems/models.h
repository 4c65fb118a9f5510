#pragma once

#include <map>
#include <memory>
#include <string>

#include <ATen/core/Tensor.h>

#include "tests/end_to_end/problems/knobs.h"

// Models are behind functions so that their users need not compile LibTorch's module headers.
namespace torch::nn {
class Module;
}

namespace gradsum::test {

// Stacked samples, by field name.
using Fields = std::map<std::string, at::Tensor>;

struct TaggerOutputs {
  // One row per token.
  at::Tensor logits;
  // One row per sample.
  at::Tensor state;
  at::Tensor size;
  at::Tensor heat;
  // One element per rare sample. Undefined if there is none: the head is then left unused.
  at::Tensor rare;
};

// Has tied, frozen, unused, sometimes used, detached and scalar parameters.
std::shared_ptr<torch::nn::Module> TaggerModel();
TaggerOutputs RunTagger(torch::nn::Module& model, const Fields& batch);

// Uses one layer twice, and has a buffer `forward_count` that its predictions depend on.
std::shared_ptr<torch::nn::Module> RegressionModel(const Knobs& knobs);
at::Tensor RunRegression(torch::nn::Module& model, const Fields& batch);

}  // namespace gradsum::test
