#include "tests/end_to_end/harness/results.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <sstream>
#include <stdexcept>

#include <nlohmann/json.hpp>

#include "tests/support/scratch_dir.h"

namespace gradsum::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

constexpr double kRounding = 2e-5;
// Learning rates are worked out in double precision, from no data.
constexpr double kLrRounding = 1e-12;

Record ParseRecord(const std::string& line) {
  const nlohmann::json object = nlohmann::json::parse(line);
  Record record = {.split = object.at("split"), .values = {{"skipped", 0}}};
  for (const auto& [key, value] : object.items()) {
    if (value.is_null()) record.values[key] = std::numeric_limits<double>::quiet_NaN();
    if (value.is_boolean()) record.values[key] = value.get<bool>() ? 1 : 0;
    if (value.is_number()) record.values[key] = value.get<double>();
  }
  return record;
}

template <typename T>
std::vector<double> Widen(const std::string& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::memcpy(values.data(), bytes.data(), values.size() * sizeof(T));
  return {values.begin(), values.end()};
}

std::map<std::string, Array> ReadSafetensors(const std::filesystem::path& path) {
  const std::string file = ReadFile(path);
  uint64_t header_size = 0;
  if (file.size() < sizeof header_size) throw std::runtime_error("no model in " + path.string());
  std::memcpy(&header_size, file.data(), sizeof header_size);
  const nlohmann::json header = nlohmann::json::parse(file.substr(sizeof header_size, header_size));

  std::map<std::string, Array> arrays;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const size_t begin = entry.at("data_offsets").at(0);
    const size_t end = entry.at("data_offsets").at(1);
    const std::string bytes = file.substr(sizeof header_size + header_size + begin, end - begin);
    Array& array = arrays[name];
    entry.at("dtype").get_to(array.dtype);
    entry.at("shape").get_to(array.shape);
    array.values = array.dtype == "I64" ? Widen<int64_t>(bytes) : Widen<float>(bytes);
  }
  return arrays;
}

bool Near(double actual, double expected, double tolerance) {
  if (!std::isfinite(expected)) return !std::isfinite(actual);
  return std::abs(actual - expected) <= tolerance * (1 + std::abs(expected));
}

AssertionResult SameRecord(const Record& actual, const Record& expected) {
  if (actual.split != expected.split) return AssertionFailure() << "split is " << actual.split;
  for (const auto& [key, value] : expected.values) {
    if (key == "time" || key == "workers" || key == "bytes_sent" || key.starts_with("seconds/")) {
      continue;
    }
    if (!actual.values.contains(key)) return AssertionFailure() << key << " is missing";
    if (!Near(actual[key], value, key == "lr" ? kLrRounding : kRounding)) {
      return AssertionFailure() << key << " is " << actual[key] << ", not " << value;
    }
  }
  return AssertionSuccess();
}

AssertionResult SameArray(const Array& actual, const Array& expected) {
  if (actual.dtype != expected.dtype || actual.shape != expected.shape ||
      actual.values.size() != expected.values.size()) {
    return AssertionFailure() << "is " << actual.dtype << testing::PrintToString(actual.shape)
                              << " with " << actual.values.size() << " elements";
  }
  for (size_t i = 0; i < expected.values.size(); ++i) {
    if (Near(actual.values[i], expected.values[i], kRounding)) continue;
    return AssertionFailure() << "has " << actual.values[i] << " at " << i << ", not "
                              << expected.values[i];
  }
  return AssertionSuccess();
}

}  // namespace

double Record::operator[](const std::string& key) const {
  if (!values.contains(key)) throw std::runtime_error("a " + split + " record has no " + key);
  return values.at(key);
}

std::vector<double> Results::Column(const std::string& key, const std::string& split) const {
  std::vector<double> column;
  for (const Record& record : records) {
    if (record.split == split) column.push_back(record[key]);
  }
  return column;
}

std::vector<Record> ReadRecords(const std::filesystem::path& out) {
  std::istringstream lines(ReadFile(out / "metrics.jsonl"));
  std::vector<Record> records;
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    records.push_back(ParseRecord(line));
  }
  return records;
}

Results ReadResults(const std::filesystem::path& out) {
  return {ReadRecords(out), ReadSafetensors(out / "model.safetensors")};
}

AssertionResult EqualToRounding(const Results& actual, const Results& expected) {
  for (size_t i = 0; i < std::min(actual.records.size(), expected.records.size()); ++i) {
    const Record& record = expected.records[i];
    if (const AssertionResult same = SameRecord(actual.records[i], record); !same) {
      return AssertionFailure() << record.split << " step " << record["step"] << ": "
                                << same.message();
    }
  }
  if (actual.records.size() != expected.records.size()) {
    return AssertionFailure() << actual.records.size() << " records, not "
                              << expected.records.size();
  }
  for (const auto& [name, array] : expected.weights) {
    if (!actual.weights.contains(name)) return AssertionFailure() << "the model has no " << name;
    if (const AssertionResult same = SameArray(actual.weights.at(name), array); !same) {
      return AssertionFailure() << name << " " << same.message();
    }
  }
  if (actual.weights.size() != expected.weights.size()) {
    return AssertionFailure() << "the model has extra tensors";
  }
  return AssertionSuccess();
}

}  // namespace gradsum::test
