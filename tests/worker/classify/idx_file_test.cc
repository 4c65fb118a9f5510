#include "worker/classify/idx_file.h"

#include <sys/resource.h>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "common/base/input_error.h"
#include "tests/support/scratch_dir.h"
#include "tests/worker/classify/idx_bytes.h"

namespace gradsum {
namespace {

using test::Gzipped;
using test::IdxBytes;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

class IdxFileTest : public ::testing::Test {
 protected:
  void ExpectRefused(const std::string& bytes, const std::string& cause) {
    const std::filesystem::path path = dir_.Write("data", bytes);
    EXPECT_THAT([&] { ReadIdxFile(path); },
                ThrowsMessage<InputError>(AllOf(StartsWith(path.string()), HasSubstr(cause))))
        << "a file of " << bytes.size() << " bytes";
  }

  test::ScratchDir dir_;
  const std::string whole_ = IdxBytes({2, 3}, {1, 2, 3, 4, 5, 255});
};

TEST_F(IdxFileTest, ReadsPlainAndGzippedFilesWhateverTheirName) {
  for (const std::string& bytes : {whole_, Gzipped(whole_)}) {
    const IdxArray array = ReadIdxFile(dir_.Write("data.gz", bytes));
    EXPECT_THAT(array.shape, ElementsAre(2, 3));
    EXPECT_THAT(array.values, ElementsAre(1, 2, 3, 4, 5, 255));
  }
}

TEST_F(IdxFileTest, ReadsAFileOfSeveralMegabytes) {
  std::vector<uint8_t> values(3'000'001);
  for (size_t i = 0; i < values.size(); ++i) values[i] = i % 251;
  EXPECT_TRUE(ReadIdxFile(dir_.Write("data", Gzipped(IdxBytes({3'000'001}, values)))).values ==
              values);
}

TEST_F(IdxFileTest, RefusesAFileCutAtAnyByte) {
  for (const std::string& bytes : {whole_, Gzipped(whole_)}) {
    for (size_t size = 0; size < bytes.size(); ++size) {
      ExpectRefused(bytes.substr(0, size), "truncated");
    }
  }
}

// zlib takes another path for reads that are larger than its buffer.
TEST_F(IdxFileTest, RefusesALargeGzipFileCutWithinItsChecksum) {
  const std::string bytes = Gzipped(IdxBytes({100'000}, std::vector<uint8_t>(100'000)));
  for (size_t cut = 1; cut <= 10; ++cut) {
    ExpectRefused(bytes.substr(0, bytes.size() - cut), "truncated");
  }
}

TEST_F(IdxFileTest, RefusesAWrongChecksum) {
  for (const uint32_t size : {6, 100'000}) {
    std::string bytes = Gzipped(IdxBytes({size}, std::vector<uint8_t>(size)));
    ++bytes[bytes.size() - 8];
    ExpectRefused(bytes, "checksum is wrong");
  }
}

TEST_F(IdxFileTest, RefusesDataBeyondTheHeadersSize) {
  ExpectRefused(whole_ + "x", "more than the 6 bytes");
  ExpectRefused(Gzipped(whole_ + "x"), "more than the 6 bytes");
}

TEST_F(IdxFileTest, RefusesOtherFormatsAndTypes) {
  ExpectRefused("<html>404</html>", "not an IDX file");
  ExpectRefused(IdxBytes({}, {1}), "not an IDX file");
  std::string floats = IdxBytes({1}, {0, 0, 0, 0});
  floats[2] = 0x0d;
  ExpectRefused(floats, "type 0x0d");
}

TEST_F(IdxFileTest, RefusesAnEmptyArray) { ExpectRefused(IdxBytes({0, 28, 28}, {}), "empty"); }

TEST_F(IdxFileTest, RefusesASizeOverTheLimitEvenIfItOverflows) {
  ExpectRefused(IdxBytes({65536, 65537}, {}), "limit of 4 GiB");
  ExpectRefused(IdxBytes({65536, 65536, 65536, 65536}, {}), "limit of 4 GiB");
  ExpectRefused(IdxBytes({UINT32_MAX, UINT32_MAX}, {}), "limit of 4 GiB");
}

TEST_F(IdxFileTest, DoesNotAllocateWhatTheHeaderClaims) {
  const auto peak_kibibytes = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
  };
  const int64_t before = peak_kibibytes();
  ExpectRefused(IdxBytes({65536, 65536}, {1, 2, 3}), "holds 3 of the 4294967296 bytes");
  EXPECT_LT(peak_kibibytes() - before, 64 * 1024);
}

TEST_F(IdxFileTest, SaysWhyAFileCannotBeRead) {
  EXPECT_THAT([&] { ReadIdxFile(dir_.path() / "absent"); },
              ThrowsMessage<InputError>(HasSubstr("absent: cannot read: No such file")));
  EXPECT_THAT([&] { ReadIdxFile(dir_.path()); },
              ThrowsMessage<InputError>(HasSubstr("cannot read: Is a directory")));
}

}  // namespace
}  // namespace gradsum
