#include "python/step_binding.h"

#include <torch/csrc/utils/pybind.h>

#include "worker/step/mean_losses.h"
#include "worker/task/watched_tensor.h"

namespace gradsum {

void BindStepWatching(pybind11::module_& module) {
  pybind11::class_<WatchedTensor>(module, "WatchedTensor")
      .def(pybind11::init<at::Tensor>())
      .def("was_written", &WatchedTensor::WasWritten)
      .def("changed", &WatchedTensor::Changed)
      .def("suspect", &WatchedTensor::Suspect)
      .def("undo", &WatchedTensor::Undo);
  module.def("is_noting_mean_losses", &MeanLosses::Noting);
  module.def("derives_from_mean_loss", &Slopes::Follows);
}

}  // namespace gradsum
