#include "python/step_binding.h"

#include <torch/csrc/utils/pybind.h>

#include "worker/model/mean_losses.h"
#include "worker/task/watched_tensor.h"

namespace gradsum {
namespace {

// In C++ for speed: each step runs this function several times over the attributes of every module.
bool HaveValues(const pybind11::list& dicts, const pybind11::list& values) {
  const Py_ssize_t count = PyList_GET_SIZE(values.ptr());
  Py_ssize_t next = 0;
  for (const pybind11::handle dict : dicts) {
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(dict.ptr(), &position, nullptr, &value) != 0;) {
      if (next == count || value != PyList_GET_ITEM(values.ptr(), next++)) return false;
    }
  }
  return next == count;
}

}  // namespace

void BindStepWatching(pybind11::module_& module) {
  pybind11::class_<WatchedTensor>(module, "WatchedTensor")
      .def(pybind11::init<at::Tensor>())
      .def("was_written", &WatchedTensor::WasWritten)
      .def("changed", &WatchedTensor::Changed)
      .def("suspect", &WatchedTensor::Suspect)
      .def("undo", &WatchedTensor::Undo);
  module.def("have_values", &HaveValues);
  module.def("is_noting_mean_losses", &MeanLosses::Noting);
  module.def("derives_from_mean_loss", &Slopes::Follows);
}

}  // namespace gradsum
