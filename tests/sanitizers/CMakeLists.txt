# Every build compiles it, but only those with TSan link it.
add_library(gradsum_tsan_mutex OBJECT tsan_mutex.cc)
target_compile_options(gradsum_tsan_mutex PRIVATE ${GRADSUM_WARNINGS} -fno-sanitize=thread)
target_link_libraries(gradsum_tsan_mutex PUBLIC absl::synchronization ${CMAKE_DL_LIBS})
target_link_options(gradsum_tsan_mutex INTERFACE -rdynamic)
