#include <fcntl.h>
#include <pty.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <map>
#include <string>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/end_to_end/harness/testbed.h"

namespace gradsum::test {
namespace {

namespace fs = std::filesystem;

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

std::map<fs::path, std::string> Contents(const fs::path& folder) {
  std::map<fs::path, std::string> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    files[entry.path()] = entry.is_regular_file() ? ReadFile(entry.path()) : "";
  }
  return files;
}

// Trains with standard output on `writer`, and returns what came out of `reader`. Closes both.
std::string ProgressOn(Testbed& bed, int reader, int writer) {
  fcntl(reader, F_SETFL, O_NONBLOCK);
  // Slow enough for a bar that limits its redraws to show a rate.
  Process& train = bed.StartTrain({.args = {.gate_from = 0, .gate_ms = 100}}, {"--cpus", "1"},
                                  {.environment = {{"TERM", "xterm"}}, .stdout_fd = writer});
  close(writer);
  std::string text;
  WaitUntil("the end of the output", [&] {
    std::array<char, 4096> block{};
    const ssize_t size = read(reader, block.data(), block.size());
    if (size > 0) text.append(block.data(), size);
    // A terminal ends with EIO.
    return size == 0 || (size < 0 && errno == EIO);
  });
  close(reader);
  EXPECT_EQ(train.Wait(), 0);
  return text;
}

TEST(ProgressTest, TerminalGetsABarThatRedrawsItself) {
  int reader = -1;
  int writer = -1;
  const winsize size = {.ws_row = 24, .ws_col = 120};
  ASSERT_EQ(openpty(&reader, &writer, nullptr, nullptr, &size), 0);
  Testbed bed;
  // The terminal itself puts a carriage return before each newline.
  EXPECT_THAT(ProgressOn(bed, reader, writer),
              AllOf(ContainsRegex("\r[^\r\n]"), HasSubstr("loss"), HasSubstr("samples/s")));
}

TEST(ProgressTest, PipeGetsPlainLines) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
  Testbed bed;
  EXPECT_THAT(ProgressOn(bed, ends[0], ends[1]),
              AllOf(HasSubstr("loss"), Not(HasSubstr("\r")), Not(HasSubstr("\x1b"))));
}

TEST(OutFolderTest, JobFileHasOverridesAndDefaultsAndRepeatsTheRun) {
  Testbed bed;
  ASSERT_EQ(bed.StartTrain({}, Args{"--cpus", "1", "epochs=3", "optimizer.lr=0.125"}).Wait(), 0);
  const Results results = ReadResults(bed.out());
  EXPECT_THAT(results.Column("lr"), AllOf(testing::SizeIs(9), testing::Each(0.125)));
  EXPECT_THAT(
      ReadFile(bed.out() / "job.yaml"),
      AllOf(HasSubstr("epochs: 3"), HasSubstr("lr: 0.125"), HasSubstr("weight_decay: 0.01")));

  const fs::path again = bed.dir().path() / "again";
  Process& repeat =
      bed.Start({kTestGradsum, "train", bed.out() / "job.yaml", "--out", again, "--cpus", "1"});
  ASSERT_EQ(repeat.Wait(), 0);
  EXPECT_TRUE(EqualToRounding(ReadResults(again), results));
}

TEST(OutFolderTest, EarlierRunIsRefusedAndLeftUntouched) {
  Testbed bed;
  bed.Train({}, {});
  const auto before = Contents(bed.out());
  Process& second = bed.StartTrain({.seed = 8}, Layout{});

  EXPECT_EQ(second.Wait(), 2);
  EXPECT_THAT(second.Stderr(), HasSubstr(bed.out().string()));
  EXPECT_EQ(Contents(bed.out()), before);
}

}  // namespace
}  // namespace gradsum::test
