#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <string>
#include <utility>

#include <torch/csrc/utils/pybind.h>

#include "common/base/input_error.h"
#include "common/tensor/error_kinds.h"
#include "common/tensor/guard.h"

namespace gradsum {

namespace py = pybind11;

// Runs `body` with the GIL, and turns Python's exceptions into gradsum's.
template <typename Body>
auto InPython(Body body) {
  const py::gil_scoped_acquire gil;
  try {
    return body();
  } catch (py::error_already_set& error) {
    if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
    const py::module_ errors = py::module_::import("gradsum._errors");
    const py::tuple described = errors.attr("describe")(error.value());
    const auto text = described[1].cast<std::string>();
    if (described[0].cast<bool>()) throw InputError(text);
    const auto is = [&](const char* kind) { return errors.attr(kind)(error.value()).cast<bool>(); };
    absl::Status status = StatusOfError(text);
    if (is("may_be_the_hosts_fault")) status = absl::AbortedError(text);
    if (is("is_out_of_memory")) status = absl::ResourceExhaustedError(text);
    if (absl::IsResourceExhausted(status)) errors.attr("free_tensors")(error.value());
    ThrowIfError(status);
    throw;
  }
}

// Takes the GIL to let go of `object`.
inline std::shared_ptr<const py::object> ToShared(py::object object) {
  return {new py::object(std::move(object)), [](const py::object* shared) {
            const py::gil_scoped_acquire gil;
            delete shared;
          }};
}

// A C++ interface whose methods are those of a Python object.
template <typename Interface>
class Adapted : public Interface {
 public:
  explicit Adapted(py::object adapter) : adapter_(ToShared(std::move(adapter))) {}

 protected:
  template <typename Result, typename... Arguments>
  Result Call(const char* method, const Arguments&... arguments) {
    return InPython([&] { return adapter_->attr(method)(arguments...).template cast<Result>(); });
  }

  const std::shared_ptr<const py::object> adapter_;
};

}  // namespace gradsum
