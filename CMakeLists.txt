cmake_minimum_required(VERSION 3.25)
project(gradsum VERSION 0.1.0 LANGUAGES C CXX)

option(GRADSUM_BUILD_TESTS "Build the tests" ON)
option(GRADSUM_CUDA "Build the GPU backend where a CUDA LibTorch and toolkit are found" ON)
option(GRADSUM_WERROR "Treat compiler warnings as errors" OFF)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(Toolchain)
include(Dependencies)
include(LibTorch)
include(Targets)

if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(server)
add_subdirectory(worker)
add_subdirectory(cli)
add_subdirectory(python)

if(GRADSUM_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(Install)
