#include "worker/task/data.h"

#include <algorithm>
#include <stdexcept>

#include <ATen/ops/stack.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "common/base/input_error.h"

namespace gradsum {
namespace {

std::string FieldNames(const Sample& sample) {
  return absl::StrJoin(sample, ", ",
                       [](std::string* out, const auto& field) { *out += field.first; });
}

std::string ShapeAndType(const at::Tensor& tensor) {
  return absl::StrCat("[", absl::StrJoin(tensor.sizes(), ", "), "] ",
                      c10::toString(tensor.scalar_type()));
}

void CheckStackable(const std::string& field, const std::vector<at::Tensor>& column) {
  for (size_t i = 1; i < column.size(); ++i) {
    if (column[i].sizes() == column[0].sizes() && column[i].dtype() == column[0].dtype()) continue;
    throw InputError(absl::StrCat("field \"", field, "\" is ", ShapeAndType(column[i]),
                                  " in the sample at position ", i, " but ",
                                  ShapeAndType(column[0]),
                                  " in the first; list it as ragged, or pad it in Collate"));
  }
}

}  // namespace

const at::Tensor& Batch::operator[](const std::string& field) const {
  const auto found = stacked.find(field);
  if (found == stacked.end()) {
    throw std::out_of_range(absl::StrCat("the batch has no stacked field \"", field,
                                         "\"; it has: ", FieldNames(stacked)));
  }
  return found->second;
}

Batch StackSamples(const std::vector<Sample>& samples, const std::vector<std::string>& ragged) {
  Batch batch;
  std::map<std::string, std::vector<at::Tensor>> columns;
  for (size_t i = 0; i < samples.size(); ++i) {
    if (!std::ranges::equal(samples[i], samples[0], {}, &Sample::value_type::first,
                            &Sample::value_type::first)) {
      throw InputError(absl::StrCat("the sample at position ", i, " has the fields ",
                                    FieldNames(samples[i]), " but the first has ",
                                    FieldNames(samples[0])));
    }
    for (const auto& [field, tensor] : samples[i]) columns[field].push_back(tensor);
  }
  for (auto& [field, column] : columns) {
    if (std::ranges::find(ragged, field) != ragged.end()) {
      batch.ragged[field] = std::move(column);
    } else {
      CheckStackable(field, column);
      batch.stacked[field] = at::stack(column);
    }
  }
  return batch;
}

}  // namespace gradsum
