#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "cli/gradsum_main.h"
#include "common/base/child_process.h"
#include "python/python_workload.h"
#include "python/step_binding.h"
#include "python/table_binding.h"
#include "worker/task/python_support.h"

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
  const gradsum::PythonSupport python = {AsTheSystemGaveThem(command), gradsum::MakePythonWorkload};
  gradsum::TaskRegistry tasks;
  tasks.python = &python;
  std::vector<std::string> words = AsTheSystemGaveThem(arguments);
  words.insert(words.begin(), "gradsum");
  const py::gil_scoped_release without_gil;
  return gradsum::GradsumMain(static_cast<int>(words.size()), gradsum::ToArgv(words).data(), tasks);
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.def("main", Main,
             "Runs the gradsum command, with Python tasks, and returns its exit code.");
  gradsum::BindRemoteTable(module);
  gradsum::BindStepWatching(module);
}
