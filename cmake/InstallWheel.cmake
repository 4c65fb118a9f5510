# Lays out the wheel's gradsum/ folder. pip's commands are launchers (see _launch.py), and all three
# start the one program.

install(TARGETS gradsum RUNTIME DESTINATION gradsum/bin)
install(TARGETS gradsum_python LIBRARY DESTINATION gradsum)
install(FILES ${PROJECT_BINARY_DIR}/python/gradsum/_built_with.py DESTINATION gradsum)
if(TARGET gradsum_cuda)
  install(TARGETS gradsum_cuda LIBRARY DESTINATION gradsum/lib)
endif()

# torch is left out: it may lie in another site-packages, so the launcher says where it is.
set_property(TARGET gradsum APPEND PROPERTY INSTALL_RPATH $ORIGIN/../lib)
set_property(TARGET gradsum_python APPEND PROPERTY INSTALL_RPATH $ORIGIN/lib)
set_target_properties(gradsum gradsum_python PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
