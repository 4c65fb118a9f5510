gradsum_library(gradsum_base base
  absl::status absl::statusor absl::strings absl::str_format absl::synchronization absl::time
  absl::span absl::cleanup PkgConfig::xxhash Threads::Threads)
gradsum_library(gradsum_codec codec gradsum_torch)
gradsum_vectorise(codec/kernels.cc)
gradsum_library(gradsum_flags flags gradsum_job gradsum_wire CLI11::CLI11)
target_compile_definitions(gradsum_flags PRIVATE GRADSUM_VERSION="${PROJECT_VERSION}")
gradsum_library(gradsum_job job
  gradsum_base gradsum_proto PkgConfig::yaml_cpp nlohmann_json::nlohmann_json)
gradsum_library(gradsum_layout layout gradsum_base gradsum_proto)
gradsum_library(gradsum_optimizer optimizer gradsum_job gradsum_torch)
gradsum_library(gradsum_step step gradsum_layout)
gradsum_library(gradsum_tensor tensor gradsum_base gradsum_proto gradsum_torch)
gradsum_library(gradsum_weights weights gradsum_layout gradsum_tensor nlohmann_json::nlohmann_json)
gradsum_library(gradsum_wire wire gradsum_step gradsum_grpc gradsum_job OpenSSL::SSL)
