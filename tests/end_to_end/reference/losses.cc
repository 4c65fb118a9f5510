#include "tests/end_to_end/reference/losses.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/mse_loss.h>

#include "tests/end_to_end/problems/datasets.h"

namespace gradsum::test {
namespace {

// A term that counts for nothing still gives its parameters a gradient, of zero.
at::Tensor Nothing(const at::Tensor& output) { return output.sum() * 0; }

double Fraction(const at::Tensor& flags) {
  return flags.numel() == 0 ? 0 : flags.to(at::kDouble).mean().item<double>();
}

}  // namespace

Forward TaggerLoss(torch::nn::Module& model, const Fields& batch) {
  const TaggerOutputs out = RunTagger(model, batch);
  const at::Tensor labels = batch.at("labels").flatten();
  const at::Tensor labelled = labels.ne(kIgnoredLabel);
  const at::Tensor size_errors = (out.size - batch.at("size")).masked_select(out.size.gt(0));
  const auto detected = static_cast<double>(size_errors.numel());
  const at::Tensor& positive = batch.at("positive");

  const at::Tensor tag = labelled.any().item<bool>() ? at::cross_entropy_loss(out.logits, labels)
                                                     : Nothing(out.logits);
  const at::Tensor size = size_errors.square().sum() / (detected + 0.25);
  const at::Tensor heat = (out.heat - positive).square().sum() / positive.sum().clamp_min(5);
  const at::Tensor activity = out.state.square().sum();

  Forward forward = {.loss = tag + 0.5 * size + heat + 0.01 * activity,
                     .values = {{"loss/tag", tag.item<double>()},
                                {"loss/size", size.item<double>()},
                                {"loss/heat", heat.item<double>()},
                                {"loss/activity", activity.item<double>()},
                                {"metric/accuracy",
                                 Fraction(out.logits.argmax(1).eq(labels).masked_select(labelled))},
                                {"metric/detected", detected}}};
  if (out.rare.defined()) {
    const at::Tensor rare =
        out.rare.numel() >= 2 ? (out.rare - 2).square().mean() : Nothing(out.rare);
    forward.loss = forward.loss + rare;
    forward.values["loss/rare"] = rare.item<double>();
  }
  return forward;
}

Forward RegressionLoss(torch::nn::Module& model, const Fields& batch) {
  const at::Tensor errors =
      at::mse_loss(RunRegression(model, batch), batch.at("target"), at::Reduction::None);
  const at::Tensor loss = errors.dot(batch.at("weight") / batch.at("weight").sum());
  return {.loss = loss,
          .values = {{"loss/squared_error", loss.item<double>()},
                     {"metric/accuracy", Fraction(batch.at("index").remainder(3).ne(1))},
                     {"metric/seen", static_cast<double>(errors.numel())}}};
}

}  // namespace gradsum::test
