#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "cli/gradsum_main.h"
#include "common/base/child_process.h"
#include "common/base/input_error.h"
#include "common/protocol/tally.h"
#include "python/python_workload.h"
#include "worker/model/mean_losses.h"
#include "worker/task/python_support.h"
#include "worker/task/remote_table.h"
#include "worker/task/watched_tensor.h"

namespace gradsum {
namespace {

namespace py = pybind11;

// A file name need not be UTF-8.
std::vector<std::string> AsTheSystemGaveThem(const py::list& words) {
  std::vector<std::string> encoded;
  for (const py::handle& word : words) {
    encoded.push_back(py::module_::import("os").attr("fsencode")(word).cast<std::string>());
  }
  return encoded;
}

int Main(const py::list& arguments, const py::list& command) {
  const PythonSupport python = {AsTheSystemGaveThem(command), MakePythonWorkload};
  TaskRegistry tasks;
  tasks.python = &python;
  std::vector<std::string> words = AsTheSystemGaveThem(arguments);
  words.insert(words.begin(), "gradsum");
  const py::gil_scoped_release without_gil;
  return GradsumMain(static_cast<int>(words.size()), ToArgv(words).data(), tasks);
}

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

void BindRemoteTable(py::module_& module) {
  py::register_local_exception_translator(Translate);
  py::class_<RemoteTable, std::shared_ptr<RemoteTable>>(module, "RemoteTable")
      .def(py::init<int64_t, int64_t, std::optional<int64_t>, double>())
      .def("look_up", &RemoteTable::LookUp, py::call_guard<py::gil_scoped_release>())
      .def("__deepcopy__",
           [](const RemoteTable& table, const py::dict& /*memo*/) { return table.Twin(); })
      .def("load", &RemoteTable::Load);
}

// In C++ for speed: each step runs this function several times over the attributes of every module.
bool HaveValues(const py::list& dicts, const py::list& values) {
  const Py_ssize_t count = PyList_GET_SIZE(values.ptr());
  Py_ssize_t next = 0;
  for (const py::handle dict : dicts) {
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(dict.ptr(), &position, nullptr, &value) != 0;
         ++next) {
      if (next == count || value != PyList_GET_ITEM(values.ptr(), next)) return false;
    }
  }
  return next == count;
}

// Adds what the Python adapter needs of the code that watches a step.
void BindStepWatching(py::module_& module) {
  py::class_<WatchedTensor>(module, "WatchedTensor")
      .def(py::init<at::Tensor>())
      .def("was_written", &WatchedTensor::WasWritten)
      .def("changed", &WatchedTensor::Changed)
      .def("suspect", &WatchedTensor::Suspect)
      .def("undo", &WatchedTensor::Undo);
  module.def("have_values", &HaveValues);
  module.def("is_noting_mean_losses", &MeanLosses::Noting);
  module.def("derives_from_mean_loss", &Slopes::Follows);
}

}  // namespace
}  // namespace gradsum

PYBIND11_MODULE(_core, module) {
  module.def("main", gradsum::Main,
             "Runs the gradsum command, with Python tasks, and returns its exit code.");
  module.attr("COLLECTED_PREFIX") = gradsum::kCollectedPrefix;
  gradsum::BindRemoteTable(module);
  gradsum::BindStepWatching(module);
}
