#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <zlib.h>

namespace gradsum::test {

// An IDX file of unsigned bytes. `values` need not match `shape`.
inline std::string IdxBytes(const std::vector<uint32_t>& shape,
                            const std::vector<uint8_t>& values) {
  std::string bytes = {0, 0, 8, static_cast<char>(shape.size())};
  for (const uint32_t extent : shape) {
    for (const unsigned shift : {24, 16, 8, 0}) bytes += static_cast<char>(extent >> shift);
  }
  return bytes.append(values.begin(), values.end());
}

inline std::string Gzipped(std::string bytes) {
  constexpr int kGzipWindowBits = 16 + MAX_WBITS;
  z_stream stream{};
  deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, kGzipWindowBits, 8, Z_DEFAULT_STRATEGY);
  std::string packed(deflateBound(&stream, bytes.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(bytes.data());
  stream.avail_in = bytes.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  deflate(&stream, Z_FINISH);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

}  // namespace gradsum::test
