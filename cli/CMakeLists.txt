gradsum_library(gradsum_cli . gradsum_server gradsum_worker)

# What `gradsum init` writes, as {name, text} pairs.
set(pairs)
foreach(name job.yaml task.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS starter/${name})
  file(READ starter/${name} text)
  string(APPEND pairs "{\"${name}\", R\"starter(${text})starter\"},\n")
endforeach()
file(CONFIGURE OUTPUT starter_files.inc CONTENT "@pairs@" @ONLY)
target_include_directories(gradsum_cli PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

gradsum_program(gradsum main.cc gradsum_cli)
