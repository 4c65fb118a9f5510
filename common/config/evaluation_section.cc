#include <cstdint>
#include <limits>

#include <absl/strings/str_cat.h>

#include "common/config/sections.h"

namespace gradsum {
namespace {

constexpr uint64_t kMaxBatchSize = std::numeric_limits<int32_t>::max();
// Lightning's default.
constexpr int kDefaultPatience = 3;

}  // namespace

v1::Evaluation ReadEvaluation(const Setting& section) {
  if (section.kind != Setting::Kind::kMap) section.MustBe("a map such as {every_steps: 500}");
  section.Allow({"every_steps", "every_epochs", "batch_size", "at_start"});
  v1::Evaluation settings;
  const Setting* steps = section.Find("every_steps");
  const Setting* epochs = section.Find("every_epochs");
  if (steps != nullptr) settings.set_every_steps(steps->Whole(0));
  if (epochs != nullptr) settings.set_every_epochs(epochs->Whole(0));
  if (steps == nullptr && epochs == nullptr) settings.set_every_epochs(1);
  if (const Setting* size = section.Find("batch_size")) {
    settings.set_batch_size(size->Whole(1, kMaxBatchSize));
  }
  settings.set_at_start(section.BoolOr("at_start", false));
  return settings;
}

std::string EvaluationToYaml(const v1::Job& job) {
  if (!job.has_evaluation()) return " null\n";
  const v1::Evaluation& settings = job.evaluation();
  return absl::StrCat(
      "\n  every_steps: ", settings.every_steps(), "\n  every_epochs: ", settings.every_epochs(),
      "\n  batch_size: ", settings.batch_size() > 0 ? absl::StrCat(settings.batch_size()) : "null",
      "\n  at_start: ", settings.at_start() ? "true" : "false", "\n");
}

v1::EarlyStop ReadEarlyStop(const Setting& section) {
  v1::EarlyStop settings;
  *settings.mutable_rule() = ReadBestRule(section, {"patience"});
  const Setting* patience = section.Find("patience");
  settings.set_patience(patience != nullptr ? patience->Whole(1) : kDefaultPatience);
  return settings;
}

std::string EarlyStopToYaml(const v1::Job& job) {
  if (!job.has_early_stop()) return " null\n";
  return absl::StrCat(" {", FormatBestRule(job.early_stop().rule()),
                      ", patience: ", job.early_stop().patience(), "}\n");
}

}  // namespace gradsum
