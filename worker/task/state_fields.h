#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace torch::nn {
class Module;
}
namespace torch::optim {
class LRScheduler;
class ReduceLROnPlateauScheduler;
}  // namespace torch::optim

namespace gradsum {

// Names the variables that make up some state. The same calls serve both directions: Add reads its
// variable when the state is saved, and overwrites it when the state is loaded.
class StateFields {
 public:
  virtual ~StateFields() = default;

  template <std::integral T>
  void Add(const std::string& name, T& value) {
    value = static_cast<T>(VisitInteger(name, static_cast<int64_t>(value)));
  }
  template <std::floating_point T>
  void Add(const std::string& name, T& value) {
    value = static_cast<T>(VisitReal(name, value));
  }
  void Add(const std::string& name, std::string& value) { VisitString(name, value); }
  // May be undefined. It is loaded in place if it already has the stored shape and dtype.
  void Add(const std::string& name, at::Tensor& value) { VisitTensor(name, value); }
  template <typename T>
  void Add(const std::string& name, std::vector<T>& values) {
    values.resize(VisitSize(name, values.size()));
    for (size_t i = 0; i < values.size(); ++i) Add(name + "/" + std::to_string(i), values[i]);
  }

  // Its parameters and buffers.
  void Add(const std::string& name, torch::nn::Module& module);
  // Its count of steps. Add any members of your own subclass that change.
  void Add(const std::string& name, torch::optim::LRScheduler& scheduler);
  void Add(const std::string& name, torch::optim::ReduceLROnPlateauScheduler& scheduler);

 protected:
  virtual int64_t VisitInteger(const std::string& name, int64_t value) = 0;
  virtual double VisitReal(const std::string& name, double value) = 0;
  virtual size_t VisitSize(const std::string& name, size_t size) = 0;
  virtual void VisitString(const std::string& name, std::string& value) = 0;
  virtual void VisitTensor(const std::string& name, at::Tensor& value) = 0;
  virtual void VisitInPlace(const std::string& name, const at::Tensor& value) = 0;
};

}  // namespace gradsum
