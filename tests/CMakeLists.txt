find_package(GTest REQUIRED)
include(GoogleTest)

# Tests are mostly macro expansions and templates, which are slow to optimize and quick to run.
add_compile_options(-O0)

gradsum_library(gradsum_test_support support gradsum_base GTest::gmock OpenSSL::SSL)

add_subdirectory(fuzz)
add_subdirectory(sanitizers)

# gradsum_discover_tests(PROGRAM ARG...): gtest_discover_tests, which also gives the label `long` to
# each suite or instantiation whose name starts with Long.
function(gradsum_discover_tests program)
  gtest_discover_tests(${program} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 TEST_LIST discovered
    ${ARGN})
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES
    ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/label_long.cmake)
endfunction()

# gradsum_test(FOLDER [AS_ONE] DEPENDENCY...): one program, named after FOLDER, from its *_test.cc
# files. AS_ONE makes its quick cases one test, as loading LibTorch takes far longer than most do.
function(gradsum_test folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg AS_ONE "" "")
  string(REPLACE "/" "_" name ${folder}_test)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cc)
  gradsum_program(${name} "${sources}" gradsum_test_support GTest::gmock_main
    ${arg_UNPARSED_ARGUMENTS})
  if(CMAKE_CXX_FLAGS MATCHES -fsanitize=thread)
    target_link_libraries(${name} PRIVATE gradsum_tsan_mutex)
  endif()
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  if(arg_AS_ONE)
    set(long Long*:*/Long*.*)
    add_test(NAME ${name} COMMAND ${name} --gtest_brief=1 --gtest_filter=-${long})
    set_tests_properties(${name} PROPERTIES TIMEOUT 240)
    gradsum_discover_tests(${name} TEST_FILTER ${long} PROPERTIES TIMEOUT 120)
  else()
    gradsum_discover_tests(${name} PROPERTIES TIMEOUT 120)
  endif()
endfunction()

gradsum_test(common/base gradsum_base)
gradsum_test(common/codec AS_ONE gradsum_codec)
gradsum_test(common/flags gradsum_flags)
gradsum_test(common/config gradsum_config)
gradsum_test(common/layout gradsum_layout)
gradsum_test(common/protocol gradsum_protocol)
gradsum_test(common/tensor gradsum_tensor)
gradsum_test(common/serialization AS_ONE gradsum_serialization)
gradsum_test(common/rpc gradsum_rpc)
gradsum_test(server/runtime gradsum_consistency)
# Not from gradsum_runtime, so that the test needs no LibTorch.
target_sources(server_runtime_test PRIVATE ${PROJECT_SOURCE_DIR}/server/runtime/coordinator_host.cc)
gradsum_test(server/checkpoint AS_ONE gradsum_checkpoint)
gradsum_test(server/coordinator gradsum_consistency)
gradsum_test(server/metrics gradsum_metrics)
gradsum_test(server/rpc AS_ONE gradsum_services)
gradsum_test(server/shard AS_ONE gradsum_shard)
gradsum_test(worker/agent AS_ONE gradsum_client gradsum_shard)
gradsum_test(worker/devices AS_ONE gradsum_devices)
gradsum_test(worker/trainer AS_ONE gradsum_trainer)
gradsum_test(worker/task AS_ONE gradsum_task)
gradsum_test(worker/classify AS_ONE gradsum_classify)
gradsum_library(gradsum_simulation simulation gradsum_client gradsum_consistency gradsum_shard)
target_compile_options(gradsum_simulation PRIVATE -O2)
gradsum_test(simulation gradsum_simulation)
set(on_simulated_gpus
  GRADSUM_GPU_RUNTIME=${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libgradsum_simulated_gpu.so)
add_subdirectory(end_to_end)
add_subdirectory(gpu)
add_subdirectory(package)
if(TARGET gradsum_cuda)
  gradsum_test(worker/cuda gradsum_cuda_headers ${CMAKE_DL_LIBS})
  add_subdirectory(worker/cuda)
endif()

# The optimizers' reference is torch.optim itself.
set_source_files_properties(server/shard/optimizer_test.cc PROPERTIES COMPILE_DEFINITIONS
  "PYTHON_WITH_TORCH=\"${Python_EXECUTABLE}\";\
REFERENCE_SCRIPT=\"${CMAKE_CURRENT_SOURCE_DIR}/server/shard/torch_optim_reference.py\"")
# The images' reference is Pillow.
set_source_files_properties(worker/classify/image_formats_test.cc PROPERTIES COMPILE_DEFINITIONS
  "PYTHON_WITH_PILLOW=\"${Python_EXECUTABLE}\";\
IMAGES_SCRIPT=\"${CMAKE_CURRENT_SOURCE_DIR}/worker/classify/pillow_images.py\"")
