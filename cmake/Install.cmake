# Defines gradsum::gradsum, and installs the programs and the package for find_package(gradsum).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Sets `result` to `target` and every library of this project that it links, at any depth.
function(linked_libraries result target)
  set(found)
  set(waiting ${target})
  while(waiting)
    list(POP_FRONT waiting name)
    string(REGEX REPLACE "^\\$<LINK_ONLY:(.*)>$" "\\1" name "${name}")
    if(NOT TARGET ${name} OR name IN_LIST found)
      continue()
    endif()
    get_property(imported TARGET ${name} PROPERTY IMPORTED)
    if(NOT imported)
      list(APPEND found ${name})
      get_property(links TARGET ${name} PROPERTY INTERFACE_LINK_LIBRARIES)
      list(APPEND waiting ${links})
    endif()
  endwhile()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# Sets `result` to the folders of the files that `target` links by path. They may lie in .venv,
# which INSTALL_RPATH_USE_LINK_PATH would leave out as a part of the source tree.
function(linked_folders result target)
  get_property(files TARGET ${target} PROPERTY INTERFACE_LINK_LIBRARIES)
  list(FILTER files INCLUDE REGEX "^/")
  list(TRANSFORM files REPLACE "/[^/]*$" "")
  list(REMOVE_DUPLICATES files)
  set(${result} ${files} PARENT_SCOPE)
endfunction()

add_library(gradsum_package INTERFACE)
add_library(gradsum::gradsum ALIAS gradsum_package)
set_target_properties(gradsum_package PROPERTIES EXPORT_NAME gradsum)
target_compile_features(gradsum_package INTERFACE cxx_std_20)
target_include_directories(gradsum_package INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(gradsum_package INTERFACE gradsum_cli)
# For a project that adds this one as a subdirectory. The config file does it for the others.
target_link_options(gradsum_package INTERFACE
  $<BUILD_INTERFACE:LINKER:-rpath,${CMAKE_LIBRARY_OUTPUT_DIRECTORY}>)

# One search path serves the build tree and the prefix. If CMake had to rewrite it on installing, it
# would pad the build's with an empty entry, which makes the loader search the working directory.
function(install_with_search_path target)
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${ARGN})
  set_target_properties(${target} PROPERTIES
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${target} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endfunction()

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
linked_folders(torch_folders gradsum_torch)
foreach(program gradsum server worker)
  install_with_search_path(${program} $ORIGIN/${bin_to_lib} $ORIGIN/../lib ${torch_folders})
endforeach()
if(TARGET gradsum_cuda)
  linked_folders(cuda_folders gradsum_torch_cuda)
  install_with_search_path(gradsum_cuda ${cuda_folders})
endif()

linked_libraries(libraries gradsum_package)
install(TARGETS ${libraries} EXPORT gradsumTargets
  ARCHIVE DESTINATION ${CMAKE_INSTALL_LIBDIR}/gradsum)

install(CODE "
  include([[${CMAKE_CURRENT_LIST_DIR}/InstallHeaders.cmake]])
  install_headers([[${PROJECT_SOURCE_DIR}]] [[${PROJECT_BINARY_DIR}/package/include]]
                  [[${CMAKE_INSTALL_INCLUDEDIR}]])")

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/gradsum)
configure_package_config_file(cmake/gradsumConfig.cmake.in package/gradsumConfig.cmake
  INSTALL_DESTINATION ${package_dir} PATH_VARS CMAKE_INSTALL_LIBDIR)
write_basic_package_version_file(package/gradsumConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT gradsumTargets NAMESPACE gradsum:: DESTINATION ${package_dir})
install(FILES
  cmake/Dependencies.cmake
  cmake/LibTorch.cmake
  ${PROJECT_BINARY_DIR}/package/gradsumConfig.cmake
  ${PROJECT_BINARY_DIR}/package/gradsumConfigVersion.cmake
  DESTINATION ${package_dir})
