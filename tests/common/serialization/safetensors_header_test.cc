#include "common/serialization/safetensors_header.h"

#include <sstream>

#include "tests/common/serialization/weight_bytes.h"

namespace gradsum::test {
namespace {

std::vector<SafetensorsEntry> Parse(const std::string& bytes) {
  std::istringstream file(bytes);
  return ReadSafetensorsHeader(file, std::ssize(bytes));
}

auto ParsingEntry(const std::string& fields, size_t data_bytes) {
  return [=] { Parse(SafetensorsBytes("{\"w\":{" + fields + "}}", std::string(data_bytes, 'x'))); };
}

constexpr char kTwoTensors[] = R"({"__metadata__":{"format":"pt"},
  "a":{"dtype":"I16","shape":[],"data_offsets":[24,26]},
  "b":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]}})";

TEST(SafetensorsHeader, ListsTensorsInTheOrderOfTheirData) {
  const std::string bytes = SafetensorsBytes(kTwoTensors, std::string(26, 'x'));
  const std::vector<SafetensorsEntry> entries = Parse(bytes);
  ASSERT_EQ(entries.size(), 2);
  EXPECT_EQ(entries[0].spec.names(0), "b");
  EXPECT_THAT(entries[0].spec.shape(), testing::ElementsAre(2, 3));
  EXPECT_EQ(entries[0].begin, bytes.size() - 26);
  EXPECT_EQ(entries[1].spec.dtype(), v1::DTYPE_I16);
  EXPECT_EQ(entries[1].end, bytes.size());
}

TEST(SafetensorsHeader, CallsEveryPrefixOfAFileTruncated) {
  const std::string bytes = SafetensorsBytes(kTwoTensors, std::string(26, 'x'));
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THAT([&] { Parse(bytes.substr(0, size)); }, Refuses("truncated")) << size;
  }
}

TEST(SafetensorsHeader, HasOffsetsBeyondFourGiB) {
  const std::string header = SafetensorsBytes(
      R"({"w":{"dtype":"U8","shape":[5,1073741824],"data_offsets":[0,5368709120]}})", "");
  std::istringstream file(header);
  const int64_t file_bytes = std::ssize(header) + (int64_t{5} << 30);
  EXPECT_EQ(ReadSafetensorsHeader(file, file_bytes).at(0).end, file_bytes);
}

TEST(SafetensorsHeader, RefusesEntriesThatDoNotDescribeTheirData) {
  EXPECT_THAT(ParsingEntry(R"("dtype":"F32","shape":[3],"data_offsets":[0,8])", 8),
              Refuses("don't fit F32 [3]"));
  EXPECT_THAT(ParsingEntry(R"("dtype":"F32","shape":[-2],"data_offsets":[8,0])", 8),
              Refuses("bad number in its shape"));
  EXPECT_THAT(
      ParsingEntry(R"("dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0])", 0),
      Refuses("impossibly large"));
  EXPECT_THAT(ParsingEntry(R"("dtype":"U8","shape":[2],"data_offsets":[2,4])", 4),
              Refuses("gap or overlap"));
  EXPECT_THAT(ParsingEntry(R"("dtype":"U8","shape":[2],"data_offsets":[0])", 2),
              Refuses("don't fit"));
  EXPECT_THAT(ParsingEntry(R"("dtype":"U8","shape":[2])", 2), Refuses("no data_offsets"));
  EXPECT_THAT(ParsingEntry(R"("dtype":"F8_E5M2","shape":[2],"data_offsets":[0,2])", 2),
              Refuses("unsupported dtype (F8_E5M2)"));
}

TEST(SafetensorsHeader, RefusesAHeaderThatIsNoTableOfTensors) {
  EXPECT_THAT([] { Parse(SafetensorsBytes("{\"w\":", "")); }, Refuses("no JSON object"));
  EXPECT_THAT([] { Parse(SafetensorsBytes("{\"w\":7}", "")); }, Refuses("no dtype"));
  EXPECT_THAT([] { Parse(std::string(16, '\xff')); }, Refuses("claims to be"));
}

}  // namespace
}  // namespace gradsum::test
