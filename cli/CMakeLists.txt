gradsum_library(gradsum_cli . gradsum_server gradsum_worker)
gradsum_program(gradsum main.cc gradsum_cli)
