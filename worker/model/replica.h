#pragma once

#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "gradsum/v1/job.pb.h"
#include "gradsum/v1/model.pb.h"
#include "worker/task/workload.h"

namespace gradsum {

// One device's copy of the model, with its tensors listed as the servers know them. Throws.
class Replica {
 public:
  Replica(const std::vector<Workload::Entry>& state, const v1::Job& job);

  const v1::Schema& schema() const { return schema_; }
  // In the schema's order. A tied tensor is listed once.
  const std::vector<at::Tensor>& parameters() const { return parameters_; }
  const std::vector<at::Tensor>& untrained() const { return untrained_; }
  // How many of the first untrained tensors are buffers. The others are frozen parameters.
  int buffers() const { return buffers_; }
  const std::vector<Workload::Entry>& tables() const { return tables_; }
  // The parameters, and then the tables that are not frozen.
  std::vector<at::Tensor> trained() const;

  // Puts the parameters in the order of `specs`, which names the same parameters.
  void Reorder(const google::protobuf::RepeatedPtrField<v1::TensorSpec>& specs);

  // Empty for a tensor that is not the model's.
  std::string NameOf(const at::Tensor& tensor) const;

 private:
  void ListTable(const Workload::Entry& entry);

  std::map<const c10::TensorImpl*, std::string> names_;
  v1::Schema schema_;
  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> untrained_;
  std::vector<Workload::Entry> tables_;
  int buffers_ = 0;
};

}  // namespace gradsum
