#include "common/config/job_changes.h"

#include "tests/common/config/job_fixture.h"

namespace gradsum {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr char kJob[] = R"(task: t
args: {rate: 1e-3, hidden: [64, 32], head: {kind: linear, size: 10}}
batch_size: 8
epochs: 2
optimizer: {name: adam, lr: 0.1, groups: [{match: "*.bias", eps: 0.5}]}
)";

class JobChangesTest : public test::JobFixture {
 protected:
  std::vector<std::string> Changes(const Overrides& overrides) const {
    std::vector<std::string> texts;
    for (const JobChange& change : IncompatibleChanges(Load(kJob), Load(kJob, overrides))) {
      EXPECT_THAT(change.text, testing::StartsWith(change.key + " was "));
      texts.push_back(change.text);
    }
    return texts;
  }
};

TEST_F(JobChangesTest, LengthCheckpointsDeterminismWireLimitsAndPlaceAreFree) {
  EXPECT_THAT(Changes({"epochs=9", "checkpoint.keep=1", "max_skipped=9", "step_timeout_minutes=1"}),
              IsEmpty());
  EXPECT_THAT(Changes({"steps=5", "checkpoint=false", "deterministic=true", "wire=int8"}),
              IsEmpty());
  v1::Job moved = Load(kJob);
  moved.set_folder("/caf\xe9");
  EXPECT_THAT(IncompatibleChanges(Load(kJob), moved), IsEmpty());
}

TEST_F(JobChangesTest, TheStartingWeightsMayMoveButNotComeGoOrBeReadDifferently) {
  const v1::Job before = Load(kJob, {"init=a.pt"});
  EXPECT_THAT(IncompatibleChanges(before, Load(kJob, {"init={path: b.pt}"})), IsEmpty());
  for (const char* other : {"init=null", "init={path: a.pt, skip: head.*}"}) {
    EXPECT_THAT(IncompatibleChanges(before, Load(kJob, {other})),
                ElementsAre(testing::Field(&JobChange::key, "init")));
  }
}

TEST_F(JobChangesTest, SpellingAndOrderAreNoChange) {
  EXPECT_THAT(Changes({"args={head: {size: 10.0, kind: linear}, hidden: [0x40, 32], rate: 0.001}",
                       "optimizer.lr=1e-1", "schedule=constant"}),
              IsEmpty());
}

TEST_F(JobChangesTest, NamesEachKeyAsTheJobFileDoes) {
  EXPECT_THAT(
      Changes({"task=u", "batch_size=16", "seed=18446744073709551615", "shuffle=no",
               "drop_last=yes", "clip_grad_norm=0.5", "group_size=4", "precision=bf16",
               "schedule.warmup_steps=3"}),
      ElementsAre("batch_size was 8 and is now 16", "clip_grad_norm was 0.0 and is now 0.5",
                  "drop_last was false and is now true", "group_size was not set and is now 4",
                  R"(precision was "fp32" and is now "bf16")",
                  "schedule.warmup_steps was 0 and is now 3",
                  "seed was 0 and is now 18446744073709551615", "shuffle was true and is now false",
                  R"(task was "t" and is now "u")"));
}

TEST_F(JobChangesTest, ReachesIntoArgs) {
  EXPECT_THAT(Changes({"args.head={kind: linear}", "args.hidden.2=16", "args.rate='0.001'",
                       "args.width=null"}),
              ElementsAre("args.head.size was 10 and is now not set",
                          "args.hidden was [64, 32] and is now [64, 32, 16]",
                          R"(args.rate was 0.001 and is now "0.001")",
                          "args.width was not set and is now null"));
}

TEST_F(JobChangesTest, ReachesIntoGroupsWithoutRepeatingWhatTheyInherit) {
  EXPECT_THAT(Changes({"optimizer.lr=0.01", "optimizer.betas=[0.8, 0.999]"}),
              ElementsAre("optimizer.betas was [0.9, 0.999] and is now [0.8, 0.999]",
                          "optimizer.lr was 0.1 and is now 0.01"));
  EXPECT_THAT(Changes({"optimizer.groups.0.lr=0.2", "optimizer.groups.1={match: a, lr: 0.3}"}),
              ElementsAre("optimizer.groups.0.lr was 0.1 and is now 0.2",
                          R"(optimizer.groups.1 was not set and is now {lr: 0.3, match: "a"})"));
  EXPECT_THAT(Changes({"optimizer.name=adamw", "optimizer.weight_decay=0"}),
              ElementsAre(R"(optimizer.name was "adam" and is now "adamw")"));
}

TEST_F(JobChangesTest, OfUpdateEvaluationAndEarlyStopOnlyTheEvaluationsBatchSizeIsFixed) {
  EXPECT_THAT(Changes({"update=devices", "evaluation={every_steps: 5, at_start: true}",
                       "early_stop.min=loss"}),
              IsEmpty());
  v1::Job seen_to_change = Load(kJob);
  seen_to_change.set_changed_parameter("w");
  EXPECT_THAT(IncompatibleChanges(seen_to_change, Load(kJob)), IsEmpty());
  EXPECT_THAT(Changes({"evaluation.batch_size=2"}),
              ElementsAre("evaluation.batch_size was not set and is now 2"));
}

TEST_F(JobChangesTest, AnOptimizerThatComesOrGoesIsAChange) {
  const v1::Job none = Load(kJob, {"optimizer=null"});
  EXPECT_THAT(IncompatibleChanges(none, none), IsEmpty());
  EXPECT_THAT(IncompatibleChanges(none, Load(kJob)),
              ElementsAre(testing::Field(&JobChange::key, "optimizer")));
  EXPECT_THAT(Changes({"optimizer=null", "table_optimizer=sgd"}),
              ElementsAre(HasSubstr("is now not set"), HasSubstr("table_optimizer was not set")));
}

TEST_F(JobChangesTest, AFieldThatNobodyListedIsIncompatible) {
  const v1::Job before = Load(kJob);
  v1::Job now = before;
  v1::Job::GetReflection()->MutableUnknownFields(&now)->AddVarint(999, 1);
  EXPECT_THAT(IncompatibleChanges(before, now),
              ElementsAre(testing::FieldsAre("", HasSubstr("999"))));
}

}  // namespace
}  // namespace gradsum
