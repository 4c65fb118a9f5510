# A project of its own. See docs/cpp-tasks.md for how to build and run it.
cmake_minimum_required(VERSION 3.25)
project(spirals LANGUAGES CXX)

find_package(gradsum REQUIRED)

add_executable(spirals_worker spirals.cc)
target_link_libraries(spirals_worker PRIVATE gradsum::gradsum)
