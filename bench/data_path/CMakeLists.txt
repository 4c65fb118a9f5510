file(GLOB sources CONFIGURE_DEPENDS *.cc)
gradsum_program(data_path "${sources}" gradsum_flags gradsum_services)
