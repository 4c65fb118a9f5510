#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace gradsum {

// One committed step or one evaluation. It holds only scalars, already added up over the whole
// batch, so no log can be handed a tensor.
struct Record {
  bool evaluation = false;
  // Both from 1. An evaluation has those of the step before it.
  int64_t step = 0;
  int64_t epoch = 0;
  int64_t samples = 0;
  int workers = 0;
  double loss = 0;
  // Unweighted.
  std::map<std::string, double> losses;
  std::map<std::string, double> metrics;

  // Training only.
  double lr = 0;
  double grad_norm = 0;
  bool skipped = false;
};

}  // namespace gradsum
