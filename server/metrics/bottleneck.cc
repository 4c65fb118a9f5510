#include "server/metrics/bottleneck.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <absl/strings/str_cat.h>

#include "common/base/text.h"

namespace gradsum {
namespace {

// Caches fill and shares are balanced in the first steps.
constexpr int64_t kWarmUpSteps = 10;
// A stretch is long enough in both ways that no single stall is taken for the rule.
constexpr int64_t kStretchSteps = 10;
constexpr double kStretchSeconds = 5;
constexpr double kDominantPart = 0.4;

}  // namespace

std::optional<std::string> Bottleneck::Note(const Record& step) {
  if (has_spoken_ || ++steps_ <= kWarmUpSteps) return std::nullopt;
  stretch_.data += step.seconds.data;
  stretch_.compute += step.seconds.compute;
  stretch_.network += step.seconds.network;
  stretch_.wait += step.seconds.wait;
  if (++stretch_steps_ < kStretchSteps || stretch_.Total() < kStretchSeconds) return std::nullopt;
  // A round's traffic is all in its last step.
  if (step.round_goes_on) return std::nullopt;
  stretch_steps_ = 0;
  const StepSeconds spent = std::exchange(stretch_, {});
  const double most = std::max({spent.data, spent.network, spent.wait});
  if (most <= spent.compute || most < kDominantPart * spent.Total()) return std::nullopt;

  has_spoken_ = true;
  const std::string start =
      absl::StrCat("note: ", std::lround(100 * most / spent.Total()), "% of a step goes on ");
  if (most == spent.data) return start + "loading samples. Give the workers more --loaders";
  if (most == spent.network) return start + NetworkRemedy(step);
  return absl::StrCat(start, "devices waiting for each other. ",
                      step.exchanges > 0
                          ? "Set group_size, so that BatchNorm needs no exchanges, or raise"
                          : "Raise",
                      " batch_size, so that the shares can be balanced");
}

std::string Bottleneck::NetworkRemedy(const Record& step) const {
  if (facts_.local) return "exchanging weights between rounds. Raise consistency.steps";
  if (step.bytes_sent == 0) return "summing gradients and updating weights. Raise batch_size";
  std::string text = "the network. ";
  if (facts_.shards < step.workers) {
    absl::StrAppend(&text, "Run more shards, one for each of the ", Counted(step.workers, "worker"),
                    ", or raise batch_size");
  } else {
    text += "Raise batch_size, or give the shards hosts of their own if they have none";
  }
  if (facts_.clips) text += ". clip_grad_norm doubles this time";
  if (!facts_.lossy_wire) text += ". wire: bf16 halves it, but gives up the one-device result";
  return text;
}

}  // namespace gradsum
