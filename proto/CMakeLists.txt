set(generated ${CMAKE_CURRENT_BINARY_DIR})

# Sets `sources` to the C++ files that a protoc generator makes from the named files.
function(generate sources suffix flags)
  set(outputs)
  file(GLOB all_protos ${CMAKE_CURRENT_SOURCE_DIR}/gradsum/v1/*.proto)
  foreach(name IN LISTS ARGN)
    set(stem ${generated}/gradsum/v1/${name}.${suffix})
    add_custom_command(
      OUTPUT ${stem}.cc ${stem}.h
      COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR} ${flags} gradsum/v1/${name}.proto
      DEPENDS ${all_protos}
      VERBATIM)
    list(APPEND outputs ${stem}.cc)
  endforeach()
  set(${sources} ${outputs} PARENT_SCOPE)
endfunction()

generate(messages pb --cpp_out=${generated} job model step coordinator shard device checkpoint)
add_library(gradsum_proto STATIC ${messages})
target_include_directories(gradsum_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${generated}>)
target_link_libraries(gradsum_proto PUBLIC protobuf::libprotobuf)

generate(services grpc.pb
  "--grpc_out=${generated};--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>"
  coordinator shard)
add_library(gradsum_grpc STATIC ${services})
target_link_libraries(gradsum_grpc PUBLIC gradsum_proto gRPC::grpc++)
