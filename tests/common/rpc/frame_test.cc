#include "common/rpc/frame.h"

#include <vector>

#include "gradsum/v1/shard.pb.h"
#include "tests/support/protos.h"
#include "tests/support/status_matchers.h"

namespace gradsum {
namespace {

const std::vector<float>& Values() {
  static const std::vector<float> values = {1.5, -2, 3};
  return values;
}

// What generated code would send.
std::string Serialized() {
  v1::PushRequest request;
  request.mutable_header()->set_chunk(300);
  request.set_values(std::string(reinterpret_cast<const char*>(Values().data()), 12));
  return request.SerializeAsString();
}

absl::Status Read(const std::string& bytes, std::vector<float>& values) {
  // One slice per byte: TCP may cut a frame anywhere.
  std::vector<grpc::Slice> slices;
  for (const char& byte : bytes) slices.emplace_back(&byte, 1);
  grpc::ByteBuffer frame(slices.data(), slices.size());
  FrameReader reader(frame);
  v1::PushHeader header;
  if (absl::Status status = reader.ReadHeader(header); !status.ok()) return status;
  EXPECT_EQ(header.chunk(), 300);
  const MutableBytes place = MutableBytesOf(absl::MakeSpan(values));
  const absl::StatusOr<Fragments> fragments = reader.ReadValues(place.size());
  if (fragments.ok()) fragments->CopyTo(place.data());
  return fragments.status();
}

TEST(Frame, IsOrdinaryProtobufThatRefersToTheSendersMemory) {
  auto owner = std::make_shared<int>();
  {
    std::vector<grpc::Slice> slices;
    ASSERT_TRUE(MakeFrame(test::Proto<v1::PushHeader>("chunk: 300"), BytesOf(Values()), owner)
                    .Dump(&slices)
                    .ok());
    std::string bytes;
    for (const grpc::Slice& slice : slices) bytes.append(slice.begin(), slice.end());
    EXPECT_EQ(bytes, Serialized());
    EXPECT_EQ(static_cast<const void*>(slices.back().begin()), Values().data());
    EXPECT_EQ(owner.use_count(), 2);
  }
  EXPECT_EQ(owner.use_count(), 1);
}

TEST(Frame, IsReadWhereverItIsCut) {
  std::vector<float> values(3);
  EXPECT_THAT(Read(Serialized(), values), test::IsOk());
  EXPECT_EQ(values, Values());
}

TEST(Frame, ThatIsTruncatedPaddedOrOfAnotherSizeIsRefused) {
  const std::string whole = Serialized();
  std::vector<float> values(3);
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_FALSE(Read(whole.substr(0, size), values).ok()) << size;
  }
  EXPECT_FALSE(Read(whole + '\0', values).ok());
  for (const size_t size : {2, 4}) {
    values.resize(size);
    EXPECT_FALSE(Read(whole, values).ok());
  }
}

}  // namespace
}  // namespace gradsum
