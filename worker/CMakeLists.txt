gradsum_library(gradsum_task task gradsum_config gradsum_layout gradsum_tensor)
gradsum_vectorise(task/gather_rows.cc)
gradsum_library(gradsum_classify classify gradsum_task JPEG::JPEG PNG::PNG ZLIB::ZLIB)
target_link_libraries(gradsum_classify PRIVATE PkgConfig::leptonica PkgConfig::webp TIFF::TIFF)
gradsum_library(gradsum_collective collective gradsum_base gradsum_torch)
gradsum_library(gradsum_devices devices
  gradsum_codec gradsum_collective gradsum_layout ${CMAKE_DL_LIBS})
gradsum_library(gradsum_model model gradsum_protocol gradsum_serialization gradsum_task)
gradsum_library(gradsum_verify verify gradsum_model)
gradsum_library(gradsum_trainer trainer gradsum_devices gradsum_optim gradsum_verify)
gradsum_library(gradsum_agent agent gradsum_protocol nlohmann_json::nlohmann_json)
gradsum_library(gradsum_client client gradsum_agent gradsum_rpc gradsum_tensor)
gradsum_library(gradsum_host host gradsum_client gradsum_devices)
gradsum_library(gradsum_worker . gradsum_classify gradsum_flags gradsum_host gradsum_trainer)

if(TARGET gradsum_torch_cuda)
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cc)
  gradsum_module(gradsum_cuda "${cuda_sources}" gradsum_base gradsum_torch_cuda ${CMAKE_DL_LIBS})
  # Every program with devices looks for it at run time.
  add_dependencies(gradsum_devices gradsum_cuda)
endif()

gradsum_program(worker main.cc gradsum_worker)
