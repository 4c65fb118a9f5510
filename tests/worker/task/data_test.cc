#include "worker/task/data.h"

#include <stdexcept>

#include <ATen/ops/full.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "common/base/input_error.h"

namespace gradsum {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

at::Tensor Full(at::IntArrayRef shape, int value, at::ScalarType type = at::kFloat) {
  return at::full(shape, value, type);
}

TEST(StackSamplesTest, StacksEachFieldInSampleOrder) {
  const Batch batch = StackSamples({{{"x", Full({3}, 1)}, {"y", Full({}, 7, at::kLong)}},
                                    {{"x", Full({3}, 2)}, {"y", Full({}, 8, at::kLong)}}});
  EXPECT_THAT(batch["x"].sizes(), ElementsAre(2, 3));
  EXPECT_EQ(batch["x"][0][2].item<float>(), 1);
  EXPECT_EQ(batch["x"][1][0].item<float>(), 2);
  EXPECT_THAT(batch["y"].sizes(), ElementsAre(2));
  EXPECT_EQ(batch["y"].scalar_type(), at::kLong);
  EXPECT_EQ(batch["y"][1].item<int64_t>(), 8);
  EXPECT_TRUE(batch.ragged.empty());
}

TEST(StackSamplesTest, KeepsARaggedFieldAsOneEntryPerSample) {
  const Batch batch = StackSamples({{{"x", Full({3}, 1)}, {"boxes", Full({2, 4}, 1)}},
                                    {{"x", Full({3}, 2)}, {"boxes", Full({0, 4}, 2)}}},
                                   {"boxes"});
  ASSERT_EQ(batch.ragged.at("boxes").size(), 2);
  EXPECT_THAT(batch.ragged.at("boxes")[0].sizes(), ElementsAre(2, 4));
  EXPECT_THAT(batch.ragged.at("boxes")[1].sizes(), ElementsAre(0, 4));
  EXPECT_THAT(batch["x"].sizes(), ElementsAre(2, 3));
  EXPECT_FALSE(batch.stacked.contains("boxes"));
}

TEST(StackSamplesTest, NamesTheSampleAndFieldOfAnotherShape) {
  const std::vector<Sample> samples = {
      {{"x", Full({3}, 0)}}, {{"x", Full({3}, 0)}}, {{"x", Full({4}, 0)}}};
  EXPECT_THAT([&] { StackSamples(samples); },
              ThrowsMessage<InputError>(
                  HasSubstr("field \"x\" is [4] Float in the sample at position 2 but [3] Float")));
}

TEST(StackSamplesTest, RefusesToPromoteAnotherType) {
  const std::vector<Sample> samples = {{{"x", Full({3}, 0)}}, {{"x", Full({3}, 0, at::kLong)}}};
  EXPECT_THAT([&] { StackSamples(samples); },
              ThrowsMessage<InputError>(HasSubstr("[3] Long in the sample at position 1")));
}

TEST(StackSamplesTest, NamesASampleWithOtherFields) {
  const std::vector<Sample> samples = {{{"x", Full({}, 0)}, {"y", Full({}, 0)}},
                                       {{"x", Full({}, 0)}, {"z", Full({}, 0)}}};
  EXPECT_THAT([&] { StackSamples(samples); },
              ThrowsMessage<InputError>(
                  HasSubstr("position 1 has the fields x, z but the first has x, y")));
}

TEST(BatchTest, ListsItsFieldsWhenAskedForAnother) {
  const Batch batch = StackSamples({{{"x", Full({}, 0)}, {"y", Full({}, 0)}}});
  EXPECT_THAT([&] { batch["z"]; },
              ThrowsMessage<std::out_of_range>(HasSubstr("field \"z\"; it has: x, y")));
}

}  // namespace
}  // namespace gradsum
