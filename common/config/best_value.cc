#include "common/config/best_value.h"

#include <vector>

#include "common/base/status.h"
#include "common/config/suggest.h"

namespace gradsum {
namespace {

// `use` begins the error.
absl::StatusOr<double> ValueOf(const v1::BestRule& rule, const char* use, double loss,
                               const std::map<std::string, double>& losses,
                               const std::map<std::string, double>& metrics) {
  std::map<std::string, double> values;
  if (!losses.empty()) values["loss"] = loss;
  for (const auto& [name, value] : losses) values["loss/" + name] = value;
  for (const auto& [name, value] : metrics) values["metric/" + name] = value;
  for (const std::string& key : {rule.key(), "metric/" + rule.key()}) {
    if (values.contains(key)) return values.at(key);
  }
  std::vector<std::string> keys;
  keys.reserve(values.size());
  for (const auto& [key, value] : values) {
    keys.push_back(key.starts_with("metric/") ? key.substr(key.find('/') + 1) : key);
  }
  return BadInput(use, " \"", rule.key(), "\", which the evaluation lacks; ",
                  Suggest(rule.key(), keys));
}

}  // namespace

absl::StatusOr<double> BestValue(const v1::BestRule& rule, double loss,
                                 const std::map<std::string, double>& losses,
                                 const std::map<std::string, double>& metrics) {
  return ValueOf(rule, "checkpoint.best is chosen by", loss, losses, metrics);
}

absl::StatusOr<double> EarlyStopValue(const v1::BestRule& rule, double loss,
                                      const std::map<std::string, double>& losses,
                                      const std::map<std::string, double>& metrics) {
  return ValueOf(rule, "early_stop watches", loss, losses, metrics);
}

}  // namespace gradsum
