#pragma once

#include <pybind11/pybind11.h>

namespace gradsum {

// Adds the class RemoteTable.
void BindRemoteTable(pybind11::module_& module);

}  // namespace gradsum
