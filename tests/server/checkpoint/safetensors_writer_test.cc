#include "server/checkpoint/safetensors_writer.h"

#include <fstream>
#include <iterator>
#include <string>

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "tests/server/checkpoint/file_size_limit.h"
#include "tests/support/scratch_dir.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using test::FailsWith;
using test::IsOk;

v1::TensorSpec Spec(const std::vector<std::string>& names, v1::Dtype dtype,
                    const std::vector<int64_t>& shape) {
  v1::TensorSpec spec;
  spec.mutable_names()->Add(names.begin(), names.end());
  spec.mutable_shape()->Add(shape.begin(), shape.end());
  spec.set_dtype(dtype);
  return spec;
}

// Leaves `file` at the start of the data.
nlohmann::json ReadHeader(std::ifstream& file) {
  uint64_t length = 0;
  for (unsigned i = 0; i < 8; ++i) length |= static_cast<uint64_t>(file.get()) << (8 * i);
  EXPECT_EQ(length % 8, 0);
  std::string text(length, '\0');
  file.read(text.data(), std::ssize(text));
  return nlohmann::json::parse(text);
}

class SafetensorsWriterTest : public ::testing::Test {
 protected:
  std::unique_ptr<SafetensorsWriter> Create(const std::vector<v1::TensorSpec>& specs) {
    return SafetensorsWriter::Create(path_, specs).value();
  }

  std::vector<fs::path> Files() const {
    return {fs::directory_iterator(dir_.path()), fs::directory_iterator()};
  }

  test::ScratchDir dir_;
  fs::path path_ = dir_.path() / "model.safetensors";
};

TEST_F(SafetensorsWriterTest, StoresMixedTiedEmptyAndScalarTensorsAligned) {
  const auto writer =
      Create({Spec({"mask"}, v1::DTYPE_BOOL, {3}), Spec({"half"}, v1::DTYPE_BF16, {1}),
              Spec({"embed", "head"}, v1::DTYPE_F32, {1, 2}), Spec({"none"}, v1::DTYPE_F32, {0, 4}),
              Spec({"count"}, v1::DTYPE_I64, {})});
  ASSERT_THAT(writer->Write(2, 4, "efgh"), IsOk());
  ASSERT_THAT(writer->Write(0, 0, "xyz"), IsOk());
  ASSERT_THAT(writer->Write(4, 0, "01234567"), IsOk());
  ASSERT_THAT(writer->Write(2, 0, "abcd"), IsOk());
  ASSERT_THAT(writer->Write(1, 0, "HH"), IsOk());
  ASSERT_THAT(writer->Finish(), IsOk());

  std::ifstream file(path_, std::ios::binary);
  EXPECT_EQ(ReadHeader(file), nlohmann::json::parse(R"({
    "__metadata__": {"format": "pt"},
    "count": {"dtype": "I64", "shape": [], "data_offsets": [0, 8]},
    "embed": {"dtype": "F32", "shape": [1, 2], "data_offsets": [8, 16]},
    "head": {"dtype": "F32", "shape": [1, 2], "data_offsets": [16, 24]},
    "none": {"dtype": "F32", "shape": [0, 4], "data_offsets": [24, 24]},
    "half": {"dtype": "BF16", "shape": [1], "data_offsets": [24, 26]},
    "mask": {"dtype": "BOOL", "shape": [3], "data_offsets": [26, 29]}})"));
  EXPECT_EQ(std::string(std::istreambuf_iterator<char>(file), {}), "01234567abcdefghabcdefghHHxyz");
}

TEST_F(SafetensorsWriterTest, WritesBeyondFourGibibytes) {
  constexpr int64_t kBig = int64_t{5} * 1024 * 1024 * 1024;
  const auto writer = Create({Spec({"big"}, v1::DTYPE_U8, {kBig}), Spec({"z"}, v1::DTYPE_U8, {1})});
  ASSERT_THAT(writer->Write(0, kBig - 1, "a"), IsOk());
  ASSERT_THAT(writer->Write(1, 0, "b"), IsOk());

  // The unfinished file is sparse, so this takes no room.
  std::ifstream file(Files().at(0), std::ios::binary);
  EXPECT_EQ(ReadHeader(file)["z"]["data_offsets"][0], kBig);
  file.seekg(kBig - 1, std::ios::cur);
  EXPECT_EQ(std::string(std::istreambuf_iterator<char>(file), {}), "ab");
}

TEST_F(SafetensorsWriterTest, ReplacesAnOlderFileOnlyOnFinish) {
  dir_.Write("model.safetensors", "older");
  auto writer = Create({Spec({"w"}, v1::DTYPE_U8, {5})});
  ASSERT_THAT(writer->Write(0, 0, "newer"), IsOk());
  EXPECT_EQ(test::ReadFile(path_), "older");
  ASSERT_THAT(writer->Finish(), IsOk());
  writer.reset();
  EXPECT_THAT(test::ReadFile(path_), ::testing::EndsWith("newer"));
  EXPECT_EQ(Files().size(), 1);
}

TEST_F(SafetensorsWriterTest, ARepeatedPieceDoesNotHideAMissingOne) {
  auto writer = Create({Spec({"w"}, v1::DTYPE_U8, {6})});
  for (const int64_t offset : {0, 0, 4}) ASSERT_THAT(writer->Write(0, offset, "ab"), IsOk());
  EXPECT_THAT(writer->Finish(), FailsWith(StatusCode::kFailedPrecondition, "byte 2 of \"w\""));
  writer.reset();
  EXPECT_TRUE(Files().empty());
}

TEST_F(SafetensorsWriterTest, RefusesAPieceOutsideItsTensor) {
  const auto writer = Create({Spec({"w"}, v1::DTYPE_U8, {4})});
  const auto refused = FailsWith(StatusCode::kOutOfRange, "no room");
  for (const int tensor : {-1, 1}) EXPECT_THAT(writer->Write(tensor, 0, "ab"), refused);
  for (const int64_t offset : {int64_t{-1}, int64_t{3}, INT64_MAX}) {
    EXPECT_THAT(writer->Write(0, offset, "ab"), refused);
  }
}

TEST_F(SafetensorsWriterTest, RefusesTensorsThatTheFormatCannotHold) {
  for (const v1::TensorSpec& spec :
       {Spec({"w", "w"}, v1::DTYPE_U8, {1}), Spec({"__metadata__"}, v1::DTYPE_U8, {1}),
        Spec({"\xff"}, v1::DTYPE_U8, {1}), Spec({}, v1::DTYPE_U8, {1}),
        Spec({"w"}, v1::DTYPE_UNSPECIFIED, {1}), Spec({"w"}, v1::DTYPE_U8, {-1})}) {
    EXPECT_THAT(SafetensorsWriter::Create(path_, {spec}),
                FailsWith(StatusCode::kInvalidArgument, path_.string()));
  }
  EXPECT_TRUE(Files().empty());
}

TEST_F(SafetensorsWriterTest, NamesAFileThatCannotBeCreated) {
  EXPECT_THAT(SafetensorsWriter::Create(dir_.path() / "absent/model.safetensors", {}),
              FailsWith(StatusCode::kNotFound, "absent/model.safetensors"));
}

TEST_F(SafetensorsWriterTest, ReportsAWriteThatIsCutShort) {
  const auto writer = Create({Spec({"w"}, v1::DTYPE_U8, {2000})});
  const absl::Status status = [&] {
    const test::FileSizeLimit limit(1000);
    return writer->Write(0, 0, std::string(2000, 'a'));
  }();

  EXPECT_THAT(std::string(status.message()),
              ::testing::HasSubstr("cannot write " + path_.string()));
  EXPECT_FALSE(writer->Finish().ok());
}

}  // namespace
}  // namespace gradsum
