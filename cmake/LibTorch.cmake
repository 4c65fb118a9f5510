# Defines gradsum_torch and, where the GPU backend can be built, gradsum_torch_cuda.
#
# find_package(Torch) is not used: on a CUDA wheel it fails without a toolkit, and it links the
# CUDA libraries into every program, which servers and CPU workers should not have to load.

file(GLOB venv_torch ${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/torch)
set(GRADSUM_TORCH_DIR "${venv_torch}" CACHE PATH "LibTorch's folder, with include/ and lib/")
set(torch_lib ${GRADSUM_TORCH_DIR}/lib)
if(NOT EXISTS ${torch_lib}/libtorch_cpu.so)
  message(FATAL_ERROR "No LibTorch in \"${GRADSUM_TORCH_DIR}\". "
                      "Run scripts/setup, or set GRADSUM_TORCH_DIR.")
endif()

# Imported, because the installed package defines it afresh from this file.
add_library(gradsum_torch INTERFACE IMPORTED GLOBAL)
# The wheel carries its own google/protobuf. -idirafter lets the system's headers win.
target_compile_options(gradsum_torch INTERFACE
  -idirafter${GRADSUM_TORCH_DIR}/include
  -idirafter${GRADSUM_TORCH_DIR}/include/torch/csrc/api/include)
target_compile_definitions(gradsum_torch INTERFACE AT_PER_OPERATOR_HEADERS)
target_link_libraries(gradsum_torch INTERFACE ${torch_lib}/libtorch_cpu.so ${torch_lib}/libc10.so)

if(GRADSUM_CUDA AND EXISTS ${torch_lib}/libtorch_cuda.so)
  # Headers come from the toolkit; the runtime and NCCL are the ones that LibTorch loads.
  find_package(CUDAToolkit QUIET)
  cmake_path(GET GRADSUM_TORCH_DIR PARENT_PATH site_packages)
  file(GLOB cudart ${site_packages}/nvidia/*/lib/libcudart.so.${CUDAToolkit_VERSION_MAJOR})
  file(GLOB nvrtc_builtins ${site_packages}/nvidia/*/lib/libnvrtc-builtins.so.*)
  set(nccl ${site_packages}/nvidia/nccl)
  if(CUDAToolkit_FOUND AND cudart AND EXISTS ${nccl}/include/nccl.h)
    add_library(gradsum_torch_cuda INTERFACE)
    target_include_directories(gradsum_torch_cuda SYSTEM INTERFACE
      ${nccl}/include ${CUDAToolkit_INCLUDE_DIRS})
    target_link_libraries(gradsum_torch_cuda INTERFACE
      gradsum_torch ${torch_lib}/libc10_cuda.so ${cudart} ${nccl}/lib/libnccl.so.2
      # Loading the first registers ATen's CUDA kernels. NVRTC finds the second only if it is loaded.
      -Wl,--push-state,--no-as-needed ${torch_lib}/libtorch_cuda.so ${nvrtc_builtins}
      -Wl,--pop-state)
  endif()
endif()
if(TARGET gradsum_torch_cuda)
  message(STATUS "GPU backend: on, with CUDA ${CUDAToolkit_VERSION}")
else()
  message(STATUS "GPU backend: off (it needs a CUDA torch wheel and a toolkit of its major version)")
endif()
