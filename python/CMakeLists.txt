# Assembles an importable package in the build folder: the extension, and links to the sources.
set(package ${PROJECT_BINARY_DIR}/python/gradsum)
file(MAKE_DIRECTORY ${package})
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/gradsum
  gradsum/*.py gradsum/*.pyi gradsum/py.typed)
foreach(file IN LISTS files)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/gradsum/${file} ${package}/${file} SYMBOLIC)
endforeach()

# This link tells the programs that they are in a build folder, and which Python to use.
file(CREATE_LINK ${Python_EXECUTABLE} ${PROJECT_BINARY_DIR}/python/interpreter SYMBOLIC)

file(STRINGS ${GRADSUM_TORCH_DIR}/include/torch/headeronly/version.h torch_release
  REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
list(TRANSFORM torch_release REPLACE ".* " "")
list(JOIN torch_release . torch_release)
file(CONFIGURE OUTPUT ${package}/_built_with.py CONTENT "TORCH_RELEASE = \"@torch_release@\"\n")

# pybind11 is torch's own copy, whose types libtorch_python was built with.
Python_add_library(gradsum_python MODULE WITH_SOABI module.cc python_workload.cc)
set_target_properties(gradsum_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package} CXX_VISIBILITY_PRESET hidden)
target_compile_options(gradsum_python PRIVATE ${GRADSUM_WARNINGS})
target_link_libraries(gradsum_python PRIVATE
  gradsum_cli ${GRADSUM_TORCH_DIR}/lib/libtorch_python.so)
add_dependencies(gradsum gradsum_python)
add_dependencies(worker gradsum_python)
