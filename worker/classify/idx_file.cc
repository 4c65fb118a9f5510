#include "worker/classify/idx_file.h"

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <string>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <zlib.h>

#include "worker/classify/refuse_file.h"

namespace gradsum {
namespace {

constexpr uint8_t kUnsignedByteType = 0x08;
constexpr int64_t kMebibyte = 1024 * 1024;
constexpr int64_t kGibibyte = 1024 * kMebibyte;
constexpr int64_t kFirstReadBytes = kMebibyte;
// gzread counts in an int.
constexpr int64_t kMaxReadBytes = kGibibyte;

// A file's contents, decompressed if it is gzipped.
class Source {
 public:
  explicit Source(const std::filesystem::path& path)
      : path_(path), file_(gzopen(path.c_str(), "rbe"), gzclose) {
    if (file_ == nullptr) RefuseWithErrno(path_);
  }

  // Reads less than `out` holds only at the end of the file.
  int64_t Read(std::span<uint8_t> out) {
    const int count = gzread(file_.get(), out.data(), out.size());
    int error = Z_OK;
    gzerror(file_.get(), &error);
    if (error == Z_ERRNO) RefuseWithErrno(path_);
    if (error == Z_BUF_ERROR) Refuse("truncated: the gzip stream ends early; fetch it again");
    if (error != Z_OK) Refuse("damaged: the gzip data or its checksum is wrong; fetch it again");
    return count;
  }

  template <typename... Pieces>
  [[noreturn]] void Refuse(const Pieces&... cause) const {
    gradsum::Refuse(path_, cause...);
  }

 private:
  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

std::array<uint8_t, 4> ReadHeaderWord(Source& source) {
  std::array<uint8_t, 4> word{};
  if (source.Read(word) < std::ssize(word)) source.Refuse("truncated: it ends within the header");
  return word;
}

std::vector<int64_t> ReadShape(Source& source) {
  const auto [first, second, type, dimensions] = ReadHeaderWord(source);
  if (first != 0 || second != 0 || dimensions == 0) source.Refuse("not an IDX file");
  if (type != kUnsignedByteType) {
    source.Refuse(absl::StrFormat("its values have IDX type 0x%02x", type),
                  "; only unsigned bytes (0x08) can be read");
  }
  std::vector<int64_t> shape(dimensions);
  for (int64_t& extent : shape) {
    for (const uint8_t byte : ReadHeaderWord(source)) extent = extent * 256 + byte;
  }
  return shape;
}

int64_t CheckedByteCount(const Source& source, const std::vector<int64_t>& shape) {
  const std::string claim = absl::StrCat("its header gives the size ", absl::StrJoin(shape, " x "));
  int64_t bytes = 1;
  for (const int64_t extent : shape) {
    if (extent == 0) source.Refuse("empty: ", claim);
    if (bytes > kMaxIdxGibibytes * kGibibyte / extent) {
      source.Refuse(claim, ", over the limit of ", kMaxIdxGibibytes, " GiB");
    }
    bytes *= extent;
  }
  return bytes;
}

std::vector<uint8_t> ReadValues(Source& source, int64_t expected) {
  std::vector<uint8_t> values;
  while (std::ssize(values) < expected) {
    const int64_t held = std::ssize(values);
    const int64_t wanted =
        std::min(expected - held, std::clamp(held, kFirstReadBytes, kMaxReadBytes));
    // zlib looks at the checksum only if the read that takes the last byte asks for more.
    values.resize(held + wanted + (held + wanted == expected ? 1 : 0));
    const int64_t count = source.Read(std::span(values).subspan(held));
    if (count < wanted) {
      source.Refuse("truncated: it holds ", held + count, " of the ", expected,
                    " bytes of data that its header promises; fetch it again");
    }
    if (count > wanted) {
      source.Refuse("too long: it holds more than the ", expected,
                    " bytes of data that its header promises");
    }
    values.resize(held + count);
  }
  return values;
}

}  // namespace

IdxArray ReadIdxFile(const std::filesystem::path& path) {
  Source source(path);
  IdxArray array{.shape = ReadShape(source)};
  array.values = ReadValues(source, CheckedByteCount(source, array.shape));
  return array;
}

}  // namespace gradsum
