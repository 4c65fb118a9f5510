#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include "worker/task/output.h"

namespace gradsum {

// Finds the derivative of a step's scalars by the values of its mean losses. Autograd can't, in
// evaluation or after detach() and item(). So from the first source on, each operator of this
// thread that reads a few numbers derived from a source is repeated on copies that do have a graph.
// At most one may live in a thread.
class Slopes {
 public:
  Slopes();
  Slopes(const Slopes&) = delete;
  ~Slopes();

  void AddSource(const at::Tensor& value);

  // A derivative for each source, undefined where `scalar` doesn't depend on it. A plain number
  // counts as the tensor whose item() it is equal to. Ends the watching.
  std::vector<at::Tensor> Of(const Number& scalar);

  // Whether this thread's Slopes follows `tensor`.
  static bool Follows(const at::Tensor& tensor);

 private:
  // A shadow copies a tensor's whole memory, so that views and writes through them are followed
  // too.
  struct Memory {
    // Keeps the storage's address from being used again.
    c10::Storage original;
    at::Tensor flat;
  };

  static std::unique_ptr<at::ObserverContext> OnStart(const at::RecordFunction& call);
  static void OnEnd(const at::RecordFunction& call, at::ObserverContext* context);
  void Repeat(const at::RecordFunction& call);
  void FollowResults(const at::RecordFunction& call);
  void Follow(const at::Tensor& tensor, const at::Tensor& shadow);
  at::Tensor ShadowOf(const at::Tensor& tensor) const;
  void Stop();

  std::vector<at::Tensor> sources_;
  std::map<const c10::StorageImpl*, Memory> memory_;
  std::map<double, at::Tensor> items_;
  std::optional<at::CallbackHandle> observer_;
  // Operators call others, and only the outermost is repeated.
  int depth_ = 0;
  std::vector<c10::IValue> results_;
};

}  // namespace gradsum
