#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "worker/task/workload.h"

namespace gradsum {

// Notices that forward changes a parameter, which the servers would not see. Throws.
//
// Version counters are compared in every step. Writes through `.data` don't move them, so values
// are compared too, in the first steps and then now and then, except a table's.
class ParameterWatch {
 public:
  explicit ParameterWatch(const std::vector<Workload::Entry>& state);

  // Call it once a step's weights are loaded.
  void BeginStep(bool with_frozen);
  // The names of those that have changed since.
  std::vector<std::string> EndStep() const;

 private:
  struct Watched {
    std::string name;
    at::Tensor tensor;
    bool is_sparse = false;
    int64_t version = 0;
    at::Tensor checksum;
  };

  bool Covers(const Watched& watched) const;
  bool ComparesValues(const Watched& watched) const;

  std::vector<Watched> watched_;
  int64_t steps_ = 0;
  bool with_frozen_ = false;
};

}  // namespace gradsum
