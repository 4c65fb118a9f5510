#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include <gtest/gtest.h>

namespace gradsum::test {

// A line of metrics.jsonl. A null is NaN, and "skipped" is always there, as 0 or 1.
struct Record {
  std::string split;
  std::map<std::string, double> values;

  // Throws if there is no such key.
  double operator[](const std::string& key) const;
};

struct Array {
  std::string dtype;
  std::vector<int64_t> shape;
  std::vector<double> values;
};

struct Results {
  std::vector<Record> records;
  std::map<std::string, Array> weights;

  // The value of `key` in each record of a split.
  std::vector<double> Column(const std::string& key, const std::string& split = "train") const;
};

// The whole lines so far of the run in the folder `out`.
std::vector<Record> ReadRecords(const std::filesystem::path& out);

// Throws if the run left no model.
Results ReadResults(const std::filesystem::path& out);

// Compares every tensor, and every value that `expected` records but those of time, workers and
// traffic.
testing::AssertionResult EqualToRounding(const Results& actual, const Results& expected);

}  // namespace gradsum::test
