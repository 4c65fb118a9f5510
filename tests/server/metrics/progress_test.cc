#include "server/metrics/progress.h"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <string>
#include <utility>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace gradsum {
namespace {

using ::testing::HasSubstr;
using ::testing::StartsWith;

// Shows only what has been flushed.
class Screen : public std::stringbuf {
 public:
  std::string Take() { return std::exchange(flushed_, ""); }

 private:
  int sync() override {
    flushed_ += str();
    str("");
    return 0;
  }

  std::string flushed_;
};

// A job of 10 epochs with 100 steps each, and 100 samples a step.
class ProgressTest : public ::testing::Test {
 protected:
  std::string Show(const Record& record, absl::Duration time) {
    now_ += time;
    progress_.Show(record, now_);
    return screen_.Take();
  }

  std::string Step(absl::Duration time, double loss = 0.5) {
    ++step_;
    return Show({.step = step_,
                 .epoch = (step_ + 99) / 100,
                 .samples = 100,
                 .loss = loss,
                 .skipped = std::isnan(loss)},
                time);
  }

  std::string Steps(int count, absl::Duration time, double loss = 0.5) {
    std::string shown;
    for (int i = 0; i < count; ++i) shown += Step(time, loss);
    return shown;
  }

  std::string Evaluate(absl::Duration time, const std::string& metric = "accuracy") {
    return Show({.evaluation = true,
                 .step = step_,
                 .epoch = 3,
                 .samples = 10000,
                 .loss = 0.34119,
                 .losses = {{"fit", 0.34119}},
                 .metrics = {{metric, 0.8791}}},
                time);
  }

  int columns_ = 0;
  int64_t step_ = 0;
  absl::Time now_ = absl::UnixEpoch();
  Screen screen_;
  std::ostream out_{&screen_};
  Progress progress_{
      out_,
      {.total_steps = 1000, .total_epochs = 10, .columns = [this] { return columns_; }},
      now_};
};

TEST_F(ProgressTest, PrintsTheFirstStepTheLastAndOneEveryTenSeconds) {
  EXPECT_EQ(Steps(1000, absl::Milliseconds(25)),
            "epoch 1/10  step 1/1000  loss 0.5000  4000 samples/s  0:25 left\n"
            "epoch 5/10  step 401/1000  loss 0.5000  4000 samples/s  0:15 left\n"
            "epoch 9/10  step 801/1000  loss 0.5000  4000 samples/s  0:05 left\n"
            "epoch 10/10  step 1000/1000  loss 0.5000  4000 samples/s  0:00 left\n");
}

TEST_F(ProgressTest, PrintsALineForEachEvaluation) {
  EXPECT_EQ(Evaluate(absl::Seconds(1)),
            "epoch 3/10  eval  loss 0.3412  accuracy 0.8791  (10000 samples)\n");
}

TEST_F(ProgressTest, EscapesNames) {
  EXPECT_THAT(Evaluate(absl::Seconds(1), "a\n\x1b[2J"), HasSubstr(R"(  a\x0a\x1b[2J 0.8791)"));
}

TEST_F(ProgressTest, DrawsABarOnATerminal) {
  columns_ = 80;
  Steps(499, absl::Seconds(1));
  EXPECT_EQ(Step(absl::Seconds(1)),
            "\r[######------] epoch 5/10  step 500/1000  loss 0.5000  100 samples/s  8:20 left"
            "\x1b[K");
}

TEST_F(ProgressTest, RedrawsTenTimesASecond) {
  columns_ = 80;
  const std::string shown = Steps(500, absl::Milliseconds(4));
  EXPECT_EQ(std::ranges::count(shown, '\r'), 20);
  EXPECT_EQ(std::ranges::count(shown, '\n'), 0);
}

TEST_F(ProgressTest, FitsATerminalAsItIsResized) {
  for (columns_ = 1; columns_ <= 200; ++columns_) {
    const std::string shown = Step(absl::Seconds(1), 1e300);
    EXPECT_LT(shown.size() - std::string("\r\x1b[K").size(), columns_) << shown;
  }
}

TEST_F(ProgressTest, DropsWholeFactsWhenNarrow) {
  columns_ = 34;
  EXPECT_EQ(Step(absl::Seconds(1)), "\repoch 1/10  step 1/1000\x1b[K");
}

TEST_F(ProgressTest, AnEvaluationTakesOverTheBarsLine) {
  columns_ = 80;
  Step(absl::Seconds(1));
  EXPECT_THAT(Evaluate(absl::Seconds(1)), StartsWith("\r\x1b[Kepoch 3/10  eval"));
}

TEST_F(ProgressTest, ClearsOnlyABarThatIsShown) {
  Step(absl::Seconds(1));
  progress_.Clear();
  EXPECT_EQ(screen_.Take(), "");
  columns_ = 80;
  Step(absl::Seconds(1));
  progress_.Clear();
  progress_.Clear();
  EXPECT_EQ(screen_.Take(), "\r\x1b[K");
}

TEST_F(ProgressTest, SmoothsTheLossButFollowsIt) {
  Steps(300, absl::Seconds(10), 1);
  EXPECT_THAT(Step(absl::Seconds(10), 3), HasSubstr("loss 1.1000"));
  Steps(300, absl::Seconds(10), 3);
  EXPECT_THAT(Step(absl::Seconds(10), 3), HasSubstr("loss 3.0000"));
}

TEST_F(ProgressTest, CountsASkippedStepAndKeepsItOutOfTheLoss) {
  Step(absl::Seconds(10), NAN);
  EXPECT_EQ(Step(absl::Seconds(20), 2e-5),
            "epoch 1/10  step 2/1000  loss 2.000e-05  5.00 samples/s  5:32:40 left  1 skipped\n");
}

TEST_F(ProgressTest, TheRateForgetsWarmUpAndOldSteps) {
  columns_ = 80;
  Step(absl::Minutes(1));
  EXPECT_THAT(Step(absl::Milliseconds(100)), HasSubstr(" 1000 samples/s"));
  Steps(500, absl::Milliseconds(100));
  Steps(60, absl::Seconds(1));
  EXPECT_THAT(Step(absl::Seconds(1)), HasSubstr(" 100 samples/s"));
}

TEST_F(ProgressTest, EvaluationsCountInTheTimeLeftButNotInTheRate) {
  Steps(300, absl::Seconds(1));
  Evaluate(absl::Minutes(1));
  // 699 steps of a second and 7 evaluations of a minute.
  EXPECT_THAT(Step(absl::Seconds(1)), HasSubstr(" 100 samples/s  18:39 left"));
}

TEST_F(ProgressTest, LeavesOutTheRateWhileTheClockStandsOrGoesBack) {
  EXPECT_EQ(Step(absl::ZeroDuration()), "epoch 1/10  step 1/1000  loss 0.5000\n");
  EXPECT_EQ(Step(-absl::Hours(1)), "epoch 1/10  step 2/1000  loss 0.5000\n");
}

}  // namespace
}  // namespace gradsum
