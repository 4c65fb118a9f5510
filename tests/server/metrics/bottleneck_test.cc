#include "server/metrics/bottleneck.h"

#include <gmock/gmock.h>

namespace gradsum {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

// All that is said in 100 steps, of which the first `unusual` go on loading.
std::vector<std::string> Advice(const Record& step, Bottleneck::Facts facts = {}, int unusual = 0) {
  Bottleneck bottleneck(facts);
  std::vector<std::string> said;
  for (int i = 0; i < 100; ++i) {
    const auto advice = bottleneck.Note(i < unusual ? Record{.seconds = {.data = 9}} : step);
    if (advice) said.push_back(*advice);
  }
  return said;
}

TEST(Bottleneck, SaysNothingWhileComputeLeadsOrOfTheWarmUp) {
  EXPECT_THAT(Advice({.seconds = {.compute = 1, .network = 0.9}}, {}, /*unusual=*/10), IsEmpty());
  EXPECT_THAT(Advice({.seconds = {0.3, 0.1, 0.3, 0.3}}), IsEmpty());
}

TEST(Bottleneck, SaysNothingOfARunTooShortToJudge) {
  EXPECT_THAT(Advice({.seconds = {.data = 0.01}}), IsEmpty());
}

TEST(Bottleneck, NamesLoadersOnce) {
  EXPECT_THAT(Advice({.seconds = {.data = 0.6, .compute = 0.4}}),
              ElementsAre(AllOf(HasSubstr("60%"), HasSubstr("--loaders"))));
}

TEST(Bottleneck, FitsTheRemedyForTheNetworkToTheJob) {
  Record step = {.workers = 4, .seconds = {.compute = 0.2, .network = 0.8}, .bytes_sent = 1};
  EXPECT_THAT(Advice(step), ElementsAre(AllOf(HasSubstr("more shards"), HasSubstr("wire: bf16"))));
  EXPECT_THAT(Advice(step, {.shards = 4, .lossy_wire = true, .clips = true}),
              ElementsAre(AllOf(HasSubstr("batch_size"), HasSubstr("clip_grad_norm"),
                                Not(HasSubstr("more shards")), Not(HasSubstr("bf16")))));
  step.bytes_sent = 0;
  EXPECT_THAT(Advice(step), ElementsAre(AllOf(HasSubstr("batch_size"), Not(HasSubstr("network")))));
}

TEST(Bottleneck, BlamesWaitsOnBatchNormOnlyWhereItExchanges) {
  EXPECT_THAT(Advice({.seconds = {.wait = 1}, .exchanges = 40}),
              ElementsAre(HasSubstr("group_size")));
  EXPECT_THAT(Advice({.seconds = {.wait = 1}}), ElementsAre(Not(HasSubstr("group_size"))));
}

}  // namespace
}  // namespace gradsum
