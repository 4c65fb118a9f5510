#include "common/config/task_args.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "common/base/input_error.h"
#include "common/config/home.h"
#include "common/config/origins.h"
#include "common/config/suggest.h"
#include "gradsum/v1/job.pb.h"

namespace gradsum {

using Json = nlohmann::json;

struct TaskArgs::Values {
  Json args;
  std::map<std::string, std::string> origins;
  std::filesystem::path folder;

  // A key that is missing is reported at `args`.
  std::string Origin(const std::string& key) const {
    auto origin = origins.find(ArgOriginKey(key));
    if (origin == origins.end()) origin = origins.find("args");
    return origin != origins.end() ? origin->second : "job";
  }
};

namespace {

template <typename T>
T Fallback(const TaskArgs& args, const std::string& key, std::optional<T> fallback) {
  if (!fallback) args.Refuse(key, "is required");
  return *std::move(fallback);
}

std::optional<int64_t> WholeNumber(const Json& value) {
  if (value.is_number_float()) {
    // Such as 1e3. From 2^53 on, digits may have been lost.
    const auto real = value.get<double>();
    if (real != std::trunc(real) || std::abs(real) >= 0x1p53) return std::nullopt;
    return static_cast<int64_t>(real);
  }
  if (!value.is_number_integer()) return std::nullopt;
  if (value.is_number_unsigned() && !std::in_range<int64_t>(value.get<uint64_t>())) {
    return std::nullopt;
  }
  return value.get<int64_t>();
}

std::string MustBe(const char* expected, const Json& value) {
  return absl::StrCat("must be ", expected, ", not ", value.dump());
}

}  // namespace

TaskArgs::TaskArgs(const v1::Job& job) {
  Values values{.args = Json::object(),
                .origins = {job.origins().begin(), job.origins().end()},
                .folder = job.folder()};
  if (!job.args_json().empty()) {
    values.args = Json::parse(job.args_json(), nullptr, /*allow_exceptions=*/false);
  }
  if (!values.args.is_object()) throw InputError("the job's args are not a JSON object");
  values_ = std::make_shared<const Values>(std::move(values));
}

void TaskArgs::Allow(const std::vector<std::string>& keys) const {
  for (const auto& arg : values_->args.items()) {
    if (std::ranges::find(keys, arg.key()) != keys.end()) continue;
    throw InputError(absl::StrCat(values_->Origin(arg.key()), ": unknown key \"", arg.key(),
                                  "\" in args; ", Suggest(arg.key(), keys)));
  }
}

bool TaskArgs::Has(const std::string& key) const {
  return values_->args.contains(key) && !values_->args.at(key).is_null();
}

bool TaskArgs::Bool(const std::string& key, std::optional<bool> fallback) const {
  if (!Has(key)) return Fallback(*this, key, fallback);
  const Json& value = values_->args.at(key);
  if (!value.is_boolean()) Refuse(key, MustBe("true or false", value));
  return value.get<bool>();
}

int64_t TaskArgs::Int(const std::string& key, std::optional<int64_t> fallback) const {
  if (!Has(key)) return Fallback(*this, key, fallback);
  const Json& value = values_->args.at(key);
  const std::optional<int64_t> number = WholeNumber(value);
  if (!number) Refuse(key, MustBe("a 64-bit whole number", value));
  return *number;
}

double TaskArgs::Double(const std::string& key, std::optional<double> fallback) const {
  if (!Has(key)) return Fallback(*this, key, fallback);
  const Json& value = values_->args.at(key);
  if (!value.is_number()) Refuse(key, MustBe("a number such as 0.5", value));
  return value.get<double>();
}

std::string TaskArgs::String(const std::string& key, std::optional<std::string> fallback) const {
  if (!Has(key)) return Fallback(*this, key, std::move(fallback));
  const Json& value = values_->args.at(key);
  if (value.is_structured()) Refuse(key, MustBe("text", value));
  if (value.is_string()) return value.get<std::string>();
  const auto spelling = values_->origins.find(ArgSpellingKey(key));
  return spelling != values_->origins.end() ? spelling->second : value.dump();
}

std::vector<int64_t> TaskArgs::Ints(const std::string& key,
                                    std::optional<std::vector<int64_t>> fallback) const {
  if (!Has(key)) return Fallback(*this, key, std::move(fallback));
  const Json& value = values_->args.at(key);
  constexpr const char* kExpected = "a list of whole numbers such as [64, 32]";
  if (!value.is_array()) Refuse(key, MustBe(kExpected, value));
  std::vector<int64_t> numbers;
  for (const Json& item : value) {
    const std::optional<int64_t> number = WholeNumber(item);
    if (!number) Refuse(key, MustBe(kExpected, value));
    numbers.push_back(*number);
  }
  return numbers;
}

std::string TaskArgs::Choice(const std::string& key, const std::vector<std::string>& choices,
                             std::optional<std::string> fallback) const {
  if (!Has(key) && !fallback) Refuse(key, absl::StrCat("is required; ", Suggest("", choices)));
  std::string choice = String(key, std::move(fallback));
  if (std::ranges::find(choices, choice) == choices.end()) {
    Refuse(key, absl::StrCat("can't be \"", choice, "\"; ", Suggest(choice, choices)));
  }
  return choice;
}

std::filesystem::path TaskArgs::Path(const std::string& key) const {
  const std::string path = String(key);
  if (path.empty()) Refuse(key, "must be a path, but is empty");
  return values_->folder / ExpandHome(path);
}

void TaskArgs::Refuse(const std::string& key, const std::string& problem) const {
  throw InputError(absl::StrCat(values_->Origin(key), ": args.", key, " ", problem));
}

}  // namespace gradsum
