# scripts/fuzz makes the programs. This keeps their sources compiling, and lets them be linted.
gradsum_library(gradsum_fuzzers . gradsum_rpc ZLIB::ZLIB)
