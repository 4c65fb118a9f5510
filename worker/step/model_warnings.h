#pragma once

#include <set>
#include <string>
#include <vector>

#include "gradsum/v1/step.pb.h"

namespace gradsum {

// What a device has seen its model do that is outside the promise. Every report repeats all of it,
// since any one may be dropped, and the server logs each warning once.
class ModelWarnings {
 public:
  void Add(const std::vector<std::string>& warnings);
  void ChangesParameters(const std::vector<std::string>& names);
  void ChangesLocalBuffers(const std::vector<std::string>& names);
  void CompilesBatchNorm();
  void EvaluatesUntrackedBatchNorm(const std::string& layer);

  void AddTo(v1::Report& report) const;

 private:
  // Lists those that no warning has covered yet. Empty if there are none.
  std::string ListNew(const std::vector<std::string>& names);

  std::set<std::string> covered_;
  std::set<std::string> warnings_;
};

}  // namespace gradsum
