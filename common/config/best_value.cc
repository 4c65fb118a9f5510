#include "common/config/best_value.h"

#include <vector>

#include "common/base/status.h"
#include "common/config/suggest.h"

namespace gradsum {

absl::StatusOr<double> BestValue(const v1::BestRule& rule, double loss,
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
  return BadInput("checkpoint.best is chosen by \"", rule.key(), "\", which the evaluation lacks; ",
                  Suggest(rule.key(), keys));
}

}  // namespace gradsum
