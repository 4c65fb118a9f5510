#include "server/metrics/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "common/base/log.h"
#include "common/base/text.h"
#include "server/metrics/number_formats.h"

namespace gradsum {
namespace {

constexpr absl::Duration kRedrawInterval = absl::Milliseconds(100);
constexpr absl::Duration kPlainLineInterval = absl::Seconds(10);
constexpr double kLossKeptPerStep = 0.95;
constexpr int64_t kMinBarCells = 5;
constexpr int64_t kMaxBarCells = 30;
constexpr char kGap[] = "  ";
constexpr char kEraseToEnd[] = "\x1b[K";

double Ratio(int64_t done, int64_t total) {
  return static_cast<double>(done) / static_cast<double>(std::max<int64_t>(total, 1));
}

// The bar gives way first, then whole facts: a number that is cut short would mislead.
std::string BarLine(std::vector<std::string> facts, double done, int64_t width) {
  std::string text = absl::StrJoin(facts, kGap);
  const int64_t cells = std::min(kMaxBarCells, width - std::ssize(text) - 3);
  if (cells >= kMinBarCells) {
    const auto filled = static_cast<int64_t>(std::clamp(done, 0.0, 1.0) * cells);
    return absl::StrCat("[", std::string(filled, '#'), std::string(cells - filled, '-'), "] ",
                        text);
  }
  while (std::ssize(text) > width) {
    facts.pop_back();
    text = absl::StrJoin(facts, kGap);
  }
  return text;
}

}  // namespace

Progress::Progress(std::ostream& out, Options options, absl::Time start)
    : out_(out), options_(std::move(options)), pace_(start) {}

void Progress::Show(const Record& record, absl::Time now) {
  if (record.evaluation) {
    ShowEvaluation(record, now);
  } else {
    ShowStep(record, now);
  }
}

void Progress::Clear() {
  if (std::exchange(bar_on_screen_, false)) out_ << '\r' << kEraseToEnd << std::flush;
}

void Progress::ShowStep(const Record& record, absl::Time now) {
  if (record.skipped) {
    ++skipped_steps_;
  } else if (std::isfinite(record.loss)) {
    loss_sum_ = kLossKeptPerStep * loss_sum_ + record.loss;
    loss_weight_ = kLossKeptPerStep * loss_weight_ + 1;
  }
  if (record.round_goes_on) return pace_.AddUntimedStep(record.samples);
  pace_.AddStep(record.samples, now);

  const int columns = options_.columns ? options_.columns() : 0;
  const absl::Duration interval = columns > 0 ? kRedrawInterval : kPlainLineInterval;
  const bool is_last = record.step == options_.total_steps;
  if (!is_last && absl::AbsDuration(now - last_shown_) < interval) return;
  last_shown_ = now;

  bar_on_screen_ = columns > 0;
  if (bar_on_screen_) {
    const double done = options_.total_steps > 0 ? Ratio(record.step, options_.total_steps)
                                                 : Ratio(record.epoch - 1, options_.total_epochs);
    // Some terminals wrap as soon as the last column is written.
    out_ << absl::StrCat("\r", BarLine(Facts(record), done, columns - 1), kEraseToEnd);
  } else {
    out_ << absl::StrJoin(Facts(record), kGap) << '\n';
  }
  out_.flush();
}

void Progress::ShowEvaluation(const Record& record, absl::Time now) {
  pace_.AddEvaluation(now);
  std::string line = absl::StrCat("epoch ", OutOf(record.epoch, options_.total_epochs), kGap);
  if (options_.steps_per_evaluation > 0) {
    absl::StrAppend(&line, "step ", OutOf(record.step, options_.total_steps), kGap);
  }
  line += "eval";
  if (!record.losses.empty()) absl::StrAppend(&line, kGap, "loss ", FormatValue(record.loss));
  for (const auto& [name, value] : record.metrics) {
    absl::StrAppend(&line, kGap, Printable(name), " ", FormatValue(value));
  }
  absl::StrAppend(&line, kGap, "(", Counted(record.samples, "sample"), ")\n");
  Clear();
  out_ << line << std::flush;
}

std::optional<absl::Duration> Progress::TimeLeft(int64_t step, int64_t epoch) const {
  if (options_.total_steps == 0) return std::nullopt;
  // The multiples of `every` after `done` and before `total`.
  const auto multiples = [](int64_t done, int64_t total, int64_t every) {
    return every > 0 ? std::max<int64_t>((total - 1) / every - done / every, 0) : 0;
  };
  const int64_t before_the_end =
      multiples(step, options_.total_steps, options_.steps_per_evaluation) +
      multiples(epoch - 1, options_.total_epochs, options_.epochs_per_evaluation);
  return pace_.TimeFor(std::max<int64_t>(options_.total_steps - step, 0), before_the_end + 1);
}

std::vector<std::string> Progress::Facts(const Record& step) const {
  std::vector<std::string> facts = {
      absl::StrCat("epoch ", OutOf(step.epoch, options_.total_epochs)),
      absl::StrCat("step ", OutOf(step.step, options_.total_steps)),
      absl::StrCat("loss ", FormatValue(loss_weight_ > 0 ? loss_sum_ / loss_weight_ : step.loss))};
  if (const auto rate = pace_.SamplesPerSecond()) {
    facts.push_back(absl::StrCat(FormatRate(*rate), " samples/s"));
  }
  if (const auto left = TimeLeft(step.step, step.epoch)) {
    facts.push_back(absl::StrCat(FormatClock(*left), " left"));
  }
  if (skipped_steps_ > 0) facts.push_back(absl::StrCat(skipped_steps_, " skipped"));
  return facts;
}

int StdoutColumns() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 ? size.ws_col : 0;
}

}  // namespace gradsum
