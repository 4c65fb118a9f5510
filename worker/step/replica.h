#pragma once

#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "gradsum/v1/model.pb.h"
#include "worker/task/workload.h"

namespace gradsum {

// One device's copy of the model, with its tensors listed as the servers know them. Throws.
class Replica {
 public:
  // With `whole_gradients`, a sparse parameter is not a table.
  explicit Replica(const std::vector<Workload::Entry>& state, bool whole_gradients = false);

  const v1::Schema& schema() const { return schema_; }
  // In the schema's order. A tied tensor is listed once.
  const std::vector<at::Tensor>& parameters() const { return parameters_; }
  const std::vector<at::Tensor>& kept() const { return kept_; }
  const std::vector<Workload::Entry>& tables() const { return tables_; }

  // Puts the parameters in the order of `specs`, which names the same ones.
  void Reorder(const google::protobuf::RepeatedPtrField<v1::TensorSpec>& specs);

  // Empty for a tensor that is not the model's.
  std::string NameOf(const at::Tensor& tensor) const;

 private:
  void ListTable(const Workload::Entry& entry);

  std::map<const c10::TensorImpl*, std::string> names_;
  v1::Schema schema_;
  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> kept_;
  std::vector<Workload::Entry> tables_;
};

}  // namespace gradsum
