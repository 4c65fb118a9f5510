# The fake driver has NVIDIA's file names, so it lies in a folder that is on no search path.
set(fake_driver ${CMAKE_CURRENT_BINARY_DIR}/fake_driver)
function(fake_driver_library name file_name)
  add_library(${name} MODULE fake_driver/${name}.cc)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${name} PRIVATE ${GRADSUM_WARNINGS})
  set_target_properties(${name} PROPERTIES
    OUTPUT_NAME ${file_name} SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${fake_driver})
  add_dependencies(worker_devices_test ${name})
endfunction()
fake_driver_library(fake_cuda cuda)
fake_driver_library(fake_nvml nvidia-ml)
target_compile_definitions(worker_devices_test PRIVATE FAKE_DRIVER_FOLDER="${fake_driver}")
target_include_directories(worker_devices_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})

gradsum_program(gpu_usage_test hardware/gpu_usage_test.cc
  gradsum_devices gradsum_test_support GTest::gmock_main)
set_target_properties(gpu_usage_test PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
# Other tests would change the free memory.
gtest_discover_tests(gpu_usage_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  PROPERTIES TIMEOUT 120 LABELS gpu RUN_SERIAL ON)
