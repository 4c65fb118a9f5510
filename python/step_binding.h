#pragma once

#include <pybind11/pybind11.h>

namespace gradsum {

// Adds to `module` what the Python adapter needs of the code that watches a step.
void BindStepWatching(pybind11::module_& module);

}  // namespace gradsum
