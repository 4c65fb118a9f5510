gradsum_library(gradsum_metrics metrics gradsum_step nlohmann_json::nlohmann_json)
gradsum_library(gradsum_coordinator coordinator
  gradsum_job gradsum_layout gradsum_metrics gradsum_step)
gradsum_library(gradsum_shard shard
  gradsum_codec gradsum_optimizer gradsum_step gradsum_tensor absl::flat_hash_map)
gradsum_vectorise(shard/one_pass_optimizer.cc)
gradsum_vectorise(shard/row_optimizer.cc)
gradsum_vectorise(shard/row_sum.cc)
gradsum_library(gradsum_checkpoint checkpoint
  gradsum_job gradsum_layout gradsum_tensor gradsum_weights nlohmann_json::nlohmann_json)
gradsum_library(gradsum_rpc rpc gradsum_shard gradsum_wire gRPC::grpc++_reflection)
gradsum_library(gradsum_prometheus prometheus gradsum_wire prometheus-cpp::pull)
gradsum_library(gradsum_server .
  gradsum_checkpoint gradsum_coordinator gradsum_flags gradsum_prometheus gradsum_rpc gradsum_shard)
gradsum_program(server main.cc gradsum_server)
