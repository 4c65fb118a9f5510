gradsum_library(gradsum_base base
  absl::status absl::statusor absl::strings absl::str_format absl::synchronization absl::time
  absl::inlined_vector absl::span absl::cleanup PkgConfig::xxhash Threads::Threads)
gradsum_library(gradsum_codec codec gradsum_tensor)
gradsum_vectorise(codec/decode_fragments.cc)
gradsum_vectorise(codec/vector_codec.cc)
gradsum_library(gradsum_config config
  gradsum_base gradsum_proto PkgConfig::yaml_cpp nlohmann_json::nlohmann_json)
gradsum_library(gradsum_flags flags gradsum_config gradsum_rpc CLI11::CLI11)
target_compile_definitions(gradsum_flags PRIVATE GRADSUM_VERSION="${PROJECT_VERSION}")
gradsum_library(gradsum_layout layout gradsum_base gradsum_proto)
gradsum_library(gradsum_optim optim gradsum_config gradsum_torch)
gradsum_library(gradsum_protocol protocol gradsum_layout)
gradsum_library(gradsum_rpc rpc gradsum_config gradsum_grpc gradsum_protocol OpenSSL::SSL)
gradsum_library(gradsum_serialization serialization
  gradsum_layout gradsum_tensor nlohmann_json::nlohmann_json)
gradsum_library(gradsum_tensor tensor gradsum_base gradsum_proto gradsum_torch)
