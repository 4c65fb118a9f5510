#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "tests/end_to_end/problems/knobs.h"

namespace gradsum::test {

// A mapping of the job file, with its values as they are written there.
using Settings = std::map<std::string, std::string>;

double NumberIn(const Settings& settings, const std::string& key, double fallback);

// A job for one of the test tasks, as both the programs and the reference run it.
struct Job {
  std::string task = "regression";
  Knobs args;
  int64_t batch_size = 8;
  int64_t epochs = 2;
  // Replaces `epochs` if positive.
  int64_t steps = 0;
  uint64_t seed = 7;
  bool shuffle = false;
  bool drop_last = false;
  // An eps well above the default keeps Adam from amplifying rounding in tiny gradients.
  Settings optimizer = {{"name", "adamw"}, {"lr", "0.02"}, {"eps", "1e-5"}};
  std::vector<Settings> groups;
  Settings schedule = {{"name", "constant"}};
  double clip_grad_norm = 0;
  // Further lines of the job file, which change nothing for the reference.
  std::string more;
};

// Two epochs of batches of 12, 12, 12 and 1, with evaluation.
Job TaggerJob();

std::string ToYaml(const Job& job);

}  // namespace gradsum::test
