# What a build without root needs. See docs/install.md.
channels: [conda-forge]
dependencies:
  - c-compiler
  - cxx-compiler
  - cmake
  - ninja
  - pkg-config
  - cli11
  - leptonica
  - libabseil
  - libcurl
  - libgrpc
  - libjpeg-turbo
  - libpng
  - libprotobuf
  - libtiff
  - libtorch=*=cpu*
  - libwebp-base
  - nlohmann_json
  - openssl
  - prometheus-cpp
  - xxhash
  - yaml-cpp
  - zlib
