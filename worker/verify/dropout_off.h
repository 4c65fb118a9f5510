#pragma once

#include <memory>

namespace gradsum {

// Switches off LibTorch's dropout operators and the dropout in attention, in the whole process. A
// model's mode doesn't reach dropout that it calls as a function. At most one may live at a time.
class DropoutOff {
 public:
  DropoutOff();
  ~DropoutOff();

 private:
  struct Kernels;
  std::unique_ptr<Kernels> kernels_;
};

}  // namespace gradsum
