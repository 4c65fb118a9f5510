#include "tests/server/coordinator/coordinator_fixture.h"

namespace gradsum::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::Pair;

// With passes of 2 samples, this many give each of the two workers 2 pieces of 64.
constexpr int kLong = 256;

class EvaluatorTest : public CoordinatorTest {
 protected:
  // Up to the first pieces of the evaluation after step 1.
  void BeginEvaluation(int samples, const std::string& settings = "",
                       const std::string& evaluation = "") {
    Begin(absl::StrCat("evaluation {every_steps: 1 ", evaluation, "} ", settings),
          absl::StrCat("train {size: 10} eval {size: ", samples, "}"));
    Commit(2);
  }

  int AttemptOf(MemberId id) const { return static_cast<int>(Told(id).assignment().attempt()); }
  std::pair<int64_t, int64_t> PieceOf(MemberId id) const {
    const v1::Range range = Told(id).assignment().devices(0).range();
    return {range.begin(), range.end()};
  }
  void Finish(MemberId id, const std::string& loss = "1") {
    Report(id, AttemptOf(id), "losses {name: 'a' weight: 1 is_sum: true total: " + loss + "}");
  }
  // Each sample's prediction is its position.
  void FinishWithPredictions(MemberId id) {
    const auto [begin, end] = PieceOf(id);
    for (int64_t i = begin; i < end; ++i) {
      Worker(id, "predictions {attempt: ", AttemptOf(id), " first: ", i, " values: '", i, "'}");
    }
    Finish(id);
  }
  // Ends a short evaluation with that loss, and takes the next step.
  void EvaluateAndStep(const std::string& loss) {
    Finish(10, loss);
    Finish(11, "0");
    if (Told(10).has_assignment() && !Told(10).assignment().evaluate()) Commit(AttemptOf(10));
  }

  std::vector<Record> Evaluations() const {
    std::vector<Record> records = All<Record>();
    std::erase_if(records, [](const Record& record) { return !record.evaluation; });
    return records;
  }
};

TEST_F(EvaluatorTest, AShortEvaluationIsOnePieceForEachWorker) {
  BeginEvaluation(6);
  EXPECT_THAT(PieceOf(10), Pair(0, 3));
  EXPECT_THAT(PieceOf(11), Pair(3, 6));
  const v1::Assignment second = Told(11).assignment();
  EXPECT_EQ(second.shares(), 2) << "so its device checks that the set can be split";
  EXPECT_EQ(second.devices(0).pass_size(), 2);
  EXPECT_EQ(second.devices(0).next().begin(), 6);
  Finish(11);
  EXPECT_TRUE(Evaluations().empty());
  Finish(10);
  ASSERT_EQ(Evaluations().size(), 1);
  EXPECT_EQ(Evaluations()[0].samples, 6);
  EXPECT_EQ(Evaluations()[0].workers, 2);
  EXPECT_FALSE(Told(10).assignment().evaluate());
}

TEST_F(EvaluatorTest, OnlyALostWorkersOpenPieceIsRedone) {
  BeginEvaluation(kLong);
  Finish(11);
  EXPECT_THAT(PieceOf(11), Pair(192, 256));
  Disconnect(11);
  for (const int begin : {0, 64, 192}) {
    ASSERT_THAT(PieceOf(10), Pair(begin, begin + 64));
    Finish(10);
  }
  EXPECT_EQ(Evaluations().at(0).samples, kLong);
  EXPECT_EQ(Evaluations().at(0).loss, 4);
}

TEST_F(EvaluatorTest, AFreeWorkerHelpsASlowOneAndTheSumKeepsTheOrderOfTheSamples) {
  BeginEvaluation(kLong);
  Finish(11, "1");
  Finish(11, "2");
  EXPECT_THAT(PieceOf(11), Pair(64, 128));
  Finish(11, "-1e30");
  Finish(10, "1e30");
  EXPECT_EQ(Evaluations().at(0).loss, 3);
}

TEST_F(EvaluatorTest, ADeterministicJobMovesAPieceOnlyIfItsWorkerIsGone) {
  BeginEvaluation(kLong, "deterministic: true");
  Finish(11);
  Finish(11);
  EXPECT_THAT(PieceOf(11), Pair(192, 256));
  Disconnect(10);
  EXPECT_THAT(PieceOf(11), Pair(0, 64));
}

TEST_F(EvaluatorTest, ALeavingWorkerFinishesItsPieceAndGetsNoOther) {
  BeginEvaluation(kLong);
  Worker(11, "leave {}");
  Finish(11);
  EXPECT_TRUE(Told(11).has_stop());
  for (int piece = 0; piece < 3; ++piece) Finish(10);
  EXPECT_EQ(Evaluations().at(0).samples, kLong);
}

TEST_F(EvaluatorTest, PiecesKeepTheGroupsAndBatchesOfTheWholeSet) {
  constexpr int kSamples = 1000;
  const auto sizes_in = [](const v1::Range& range, std::vector<int64_t>& sizes) {
    for (int64_t i = 0; i < range.groups(); ++i) sizes.push_back(SizeOf(Slice(range, i, i + 1)));
  };
  const auto set = Proto<v1::Range>("end: ", kSamples);
  for (const bool in_batches : {false, true}) {
    BeginEvaluation(kSamples, "group_size: 3", in_batches ? "batch_size: 7" : "");
    Disconnect(11);
    std::vector<int64_t> sizes;
    std::vector<int64_t> expected;
    while (Told(10).assignment().evaluate()) {
      sizes_in(Told(10).assignment().devices(0).range(), sizes);
      Finish(10);
    }
    sizes_in(in_batches ? InBatches(set, 7) : InGroups(set, 3), expected);
    EXPECT_EQ(sizes, expected);
  }
}

TEST_F(EvaluatorTest, OutOfMemoryRedoesOnePieceInSmallerPassesOrNamesTheBatchSize) {
  const auto run_out = [&] {
    Worker(11,
           "redo {cause: CAUSE_OUT_OF_MEMORY evaluate: true samples: 2 attempt: ", AttemptOf(11),
           "}");
  };
  BeginEvaluation(6);
  const int untouched = AttemptOf(10);
  run_out();
  EXPECT_THAT(PieceOf(11), Pair(3, 6));
  EXPECT_EQ(Told(11).assignment().devices(0).pass_size(), 1);
  EXPECT_EQ(AttemptOf(10), untouched);

  BeginEvaluation(6, "", "batch_size: 2");
  run_out();
  EXPECT_THAT(Told(11).stop().message(), HasSubstr("evaluation.batch_size"));
}

TEST_F(EvaluatorTest, AnotherWorkerScoresThePredictionsInOrderIfTheFirstIsLost) {
  BeginEvaluation(2);
  FinishWithPredictions(11);
  FinishWithPredictions(10);
  ASSERT_TRUE(Told(10).has_score());
  Disconnect(10);
  EXPECT_THAT(Told(11, 2).predictions().values(), ElementsAre("0"));
  EXPECT_THAT(Told(11, 1).predictions().values(), ElementsAre("1"));
  Worker(11, "report {attempt: ", Told(11).score().attempt(),
         " samples: 2 metrics {name: 'map' is_sum: true total: 0.5}}");
  EXPECT_EQ(Evaluations().at(0).loss, 2);
  EXPECT_THAT(Evaluations().at(0).metrics, ElementsAre(Pair("map", 0.5)));
}

TEST_F(EvaluatorTest, TheWatchdogNamesEachWorkerWithAPieceAndDropsOnlyTheStuckOne) {
  BeginEvaluation(6, "step_timeout_minutes: 1");
  Tick(30);
  EXPECT_THAT(Notices().back(), HasSubstr("cpu 0), worker 2 (h: cpu 0) in evaluation"));
  Finish(10);
  Tick(61);
  EXPECT_THAT(Told(11).stop().message(), HasSubstr("in evaluation"));
  EXPECT_THAT(PieceOf(10), Pair(3, 6));
}

TEST_F(EvaluatorTest, EarlyStopCountsEvaluationsInARowThatAreNoBetter) {
  BeginEvaluation(6, "early_stop {rule {key: 'loss'} patience: 2}");
  for (const char* loss : {"5", "6", "4", "-inf"}) EvaluateAndStep(loss);
  EXPECT_THAT(Notices(), Not(Contains(HasSubstr("early_stop"))));
  EvaluateAndStep("4");
  EXPECT_THAT(Notices(), Contains("early_stop ends the job after step 5: loss has not improved in "
                                  "2 evaluations since it was 4 at step 3"));
  EXPECT_EQ(All<Record>().back().step, 5);
}

TEST_F(EvaluatorTest, AKeyThatTheEvaluationLacksEndsTheJob) {
  BeginEvaluation(6, "early_stop {rule {key: 'accuracy'} patience: 2}");
  for (const MemberId id : {10, 11}) Finish(id);
  EXPECT_THAT(All<Termination>().at(0).status,
              FailsWith(absl::StatusCode::kInvalidArgument, "early_stop watches"));
}

}  // namespace
}  // namespace gradsum::test
