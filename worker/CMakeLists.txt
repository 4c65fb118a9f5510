gradsum_library(gradsum_task task gradsum_job gradsum_layout gradsum_tensor)
gradsum_vectorise(task/gather_rows.cc)
gradsum_library(gradsum_classify tasks/classify
  gradsum_task JPEG::JPEG PNG::PNG ZLIB::ZLIB PkgConfig::xxhash)
gradsum_library(gradsum_devices devices
  gradsum_codec gradsum_layout gradsum_tensor ${CMAKE_DL_LIBS})
gradsum_library(gradsum_replica step
  gradsum_devices gradsum_step gradsum_task gradsum_verify gradsum_weights PkgConfig::xxhash)
gradsum_library(gradsum_verify verify gradsum_replica)
gradsum_library(gradsum_hub hub gradsum_devices gradsum_optimizer gradsum_step gradsum_wire)
gradsum_library(gradsum_worker . gradsum_classify gradsum_flags gradsum_hub gradsum_replica)

if(TARGET gradsum_torch_cuda)
  file(GLOB cuda_sources CONFIGURE_DEPENDS devices/cuda/*.cc)
  add_library(gradsum_cuda MODULE ${cuda_sources} devices/port_arrays.cc)
  target_include_directories(gradsum_cuda PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(gradsum_cuda PRIVATE ${GRADSUM_WARNINGS})
  target_link_libraries(gradsum_cuda PRIVATE gradsum_base gradsum_codec gradsum_torch_cuda)
  target_link_options(gradsum_cuda PRIVATE LINKER:--no-undefined)
  # Every program with devices looks for it at run time.
  add_dependencies(gradsum_devices gradsum_cuda)
endif()

gradsum_program(worker main.cc gradsum_worker)
