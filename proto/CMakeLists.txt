set(generated ${CMAKE_CURRENT_BINARY_DIR})

# Sets `sources` to the C++ files that a protoc generator makes from the named files.
function(generate sources suffix flags)
  set(outputs)
  file(GLOB_RECURSE all_protos ${CMAKE_CURRENT_SOURCE_DIR}/*.proto)
  foreach(name IN LISTS ARGN)
    set(stem ${generated}/${name}.${suffix})
    add_custom_command(
      OUTPUT ${stem}.cc ${stem}.h
      COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR} ${flags} ${name}.proto
      DEPENDS ${all_protos}
      VERBATIM)
    list(APPEND outputs ${stem}.cc)
  endforeach()
  set(${sources} ${outputs} PARENT_SCOPE)
endfunction()

set(with_services gradsum/v1/coordinator gradsum/v1/shard gradsum/v1/status)
set(others checkpoint device job model state step tensorboard)
list(TRANSFORM others PREPEND gradsum/v1/)

generate(messages pb --cpp_out=${generated} ${with_services} ${others} grpc/health/v1/health)
add_library(gradsum_proto STATIC ${messages})
target_include_directories(gradsum_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
target_link_libraries(gradsum_proto PUBLIC protobuf::libprotobuf)

generate(services grpc.pb
  "--grpc_out=${generated};--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>"
  ${with_services})
add_library(gradsum_grpc STATIC ${services})
target_link_libraries(gradsum_grpc PUBLIC gradsum_proto gRPC::grpc++)
