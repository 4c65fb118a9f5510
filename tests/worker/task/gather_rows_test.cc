#include "worker/task/gather_rows.h"

#include <cstdint>
#include <functional>
#include <vector>

#include <ATen/Context.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/randint.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

namespace gradsum {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr int64_t kRows = 5;
// Not a multiple of any vector's length.
constexpr int64_t kWidth = 19;

using Loss = std::function<at::Tensor(const at::Tensor& rows, const at::Tensor& gathered)>;

// Small whole numbers, whose sums are exact in any order.
at::Tensor WholeNumbers(at::IntArrayRef shape, at::ScalarType type = at::kFloat) {
  return at::randint(-3, 4, shape, type);
}

class GatherRowsTest : public ::testing::Test {
 protected:
  GatherRowsTest() { at::manual_seed(0); }

  static void ExpectAsEmbedding(const at::Tensor& places, const Loss& loss,
                                at::ScalarType type = at::kFloat) {
    const at::Tensor rows = WholeNumbers({kRows, kWidth}, type).set_requires_grad(true);
    const at::Tensor got = GatherRows(rows, places);
    const at::Tensor expected = at::embedding(rows, places);
    EXPECT_TRUE(got.equal(expected));
    EXPECT_TRUE(torch::autograd::grad({loss(rows, got)}, {rows})[0].equal(
        torch::autograd::grad({loss(rows, expected)}, {rows})[0]));
  }

  static at::Tensor Squares(const at::Tensor& /*rows*/, const at::Tensor& gathered) {
    return gathered.square().sum();
  }
};

TEST_F(GatherRowsTest, AddsTheGradientsOfRepeatedPlacesOfAnyShape) {
  for (const std::vector<int64_t>& shape :
       {std::vector<int64_t>{}, {0}, {3, 0}, {2}, {40}, {4, 3, 2}}) {
    SCOPED_TRACE(at::IntArrayRef(shape));
    const at::Tensor places = at::randint(kRows, shape, at::kLong);
    const at::Tensor weights = WholeNumbers({places.numel(), kWidth});
    ExpectAsEmbedding(places, [&](const at::Tensor& /*rows*/, const at::Tensor& gathered) {
      return gathered.view({-1, kWidth}).mul(weights).sum();
    });
  }
}

TEST_F(GatherRowsTest, TakesStridedPlacesAndABroadcastGradient) {
  ExpectAsEmbedding(
      at::randint(kRows, {12, 2}, at::kLong).select(1, 0),
      [](const at::Tensor& /*rows*/, const at::Tensor& gathered) { return gathered.sum(); });
}

TEST_F(GatherRowsTest, AHookOnItsResultOutlastsAChangeInPlace) {
  ExpectAsEmbedding(at::randint(kRows, {4, 3}, at::kLong),
                    [](const at::Tensor& rows, const at::Tensor& gathered) {
                      gathered.register_hook([](const at::Tensor& part) { return part.mul(3); });
                      return Squares(rows, gathered.mul_(2));
                    });
}

TEST_F(GatherRowsTest, TakesAGradientOfZerosThatHasNoMemory) {
  ExpectAsEmbedding(
      at::randint(kRows, {12}, at::kLong),
      [](const at::Tensor& /*rows*/, const at::Tensor& gathered) { return gathered.sgn().sum(); });
}

struct StopGradient : torch::autograd::Function<StopGradient> {
  static at::Tensor forward(AutogradContext* /*context*/, const at::Tensor& input) {
    return input.clone();
  }
  static variable_list backward(AutogradContext* /*context*/, const variable_list& /*gradients*/) {
    return variable_list(1);
  }
};

TEST_F(GatherRowsTest, PassesOnTheLackOfAGradient) {
  const at::Tensor rows = WholeNumbers({kRows, kWidth}).set_requires_grad(true);
  StopGradient::apply(GatherRows(rows, at::randint(kRows, {12}, at::kLong))).sum().backward();
  EXPECT_FALSE(rows.grad().defined());
}

TEST_F(GatherRowsTest, APenaltyOnTheGradientIsDifferentiated) {
  ExpectAsEmbedding(at::randint(kRows, {12}, at::kLong), [](const at::Tensor& rows,
                                                            const at::Tensor& gathered) {
    return Squares(rows, torch::autograd::grad({Squares(rows, gathered)}, {rows}, {},
                                               /*retain_graph=*/true, /*create_graph=*/true)[0]);
  });
}

TEST_F(GatherRowsTest, TakesOtherTypes) {
  for (const at::ScalarType type : {at::kDouble, at::kBFloat16}) {
    ExpectAsEmbedding(at::randint(kRows, {12}, at::kLong), Squares, type);
  }
}

}  // namespace
}  // namespace gradsum
