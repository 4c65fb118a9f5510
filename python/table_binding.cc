#include "python/table_binding.h"

#include <pybind11/stl.h>

#include <exception>
#include <memory>
#include <optional>

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "common/base/input_error.h"
#include "worker/task/remote_table.h"

namespace gradsum {
namespace {

namespace py = pybind11;

// NOLINTNEXTLINE(performance-unnecessary-value-param): the signature is pybind11's.
void Translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    PyErr_SetString(py::module_::import("gradsum._errors").attr("InputError").ptr(), error.what());
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(thrown);
  }
}

}  // namespace

void BindRemoteTable(py::module_& module) {
  py::register_local_exception_translator(Translate);
  py::class_<RemoteTable, std::shared_ptr<RemoteTable>>(module, "RemoteTable")
      .def(py::init<int64_t, int64_t, std::optional<int64_t>, double>())
      .def("look_up", &RemoteTable::LookUp, py::call_guard<py::gil_scoped_release>())
      .def("__deepcopy__",
           [](const RemoteTable& table, const py::dict& /*memo*/) { return table.Twin(); })
      .def("load", &RemoteTable::Load);
}

}  // namespace gradsum
