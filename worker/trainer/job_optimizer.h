#pragma once

#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "common/config/parameter_groups.h"
#include "worker/model/replica.h"

namespace gradsum {

// The job file's optimizer on a device, in fused kernels. As on the shards, a parameter with fewer
// bits than fp32 is trained through an fp32 master copy. Methods throw, and need gradients off.
class JobOptimizer {
 public:
  // `optimizer` must outlive it.
  JobOptimizer(const v1::Optimizer& optimizer, const Replica& replica);

  // A parameter whose gradient is undefined takes no step.
  void Step(const std::vector<at::Tensor>& gradients, double lr_factor);

  // Brings the master copies up to date with what others have written to the parameters.
  void AdoptParameters();

  // What it updates for the replica's parameter of that index: the parameter or its master copy.
  const at::Tensor& weights(int index) const { return parameters_[index].weights; }
  // Its state as a checkpoint holds it. Writing to these tensors changes the state.
  std::vector<std::pair<v1::TensorSpec, at::Tensor>> State() const;
  // Forgets all steps.
  void Reset();

 private:
  struct Parameter {
    v1::TensorSpec spec;
    Rule rule;
    at::Tensor in_model;
    at::Tensor weights;
    std::map<std::string, at::Tensor> arrays;
    // An int64 on the CPU.
    at::Tensor steps;

    bool has_master() const { return !weights.is_same(in_model); }
  };

  std::vector<Parameter> parameters_;
};

}  // namespace gradsum
