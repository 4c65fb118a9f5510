#pragma once

#include <memory>
#include <vector>

#include <ATen/core/Tensor.h>

#include "worker/task/output.h"

namespace gradsum {

// Finds the derivative of a step's scalars by the values of its mean losses. Autograd can't, in
// evaluation or after detach() and item(). So from the first source on, each operator of this
// thread that reads a few numbers derived from a source is repeated on copies that do have a graph.
// At most one may live in a thread.
class Slopes {
 public:
  Slopes();
  ~Slopes();

  void AddSource(const at::Tensor& value);

  // A derivative for each source, undefined where `scalar` doesn't depend on it. A plain number
  // counts as the tensor whose item() it is equal to. Ends the watching.
  std::vector<at::Tensor> Of(const Number& scalar);

  // Whether this thread's Slopes follows `tensor`.
  static bool Follows(const at::Tensor& tensor);

  class Shadows;

 private:
  std::unique_ptr<Shadows> shadows_;
};

}  // namespace gradsum
