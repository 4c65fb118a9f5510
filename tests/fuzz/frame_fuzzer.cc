// An input is a byte for the size of the slices, a byte for the number of bytes that the receiver
// expects, and a frame.

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/rpc/frame.h"
#include "gradsum/v1/shard.pb.h"
#include "tests/fuzz/require.h"

namespace gradsum::test {
namespace {

struct Contents {
  std::string header;
  std::string values;
  bool operator==(const Contents&) const = default;
};

grpc::ByteBuffer Sliced(std::string_view bytes, size_t slice_size) {
  std::vector<grpc::Slice> slices;
  for (size_t at = 0; at < bytes.size(); at += slice_size) {
    slices.emplace_back(&bytes[at], std::min(slice_size, bytes.size() - at));
  }
  return {slices.data(), slices.size()};
}

std::optional<Contents> Read(const grpc::ByteBuffer& frame, google::protobuf::MessageLite& header,
                             std::vector<std::byte>& values) {
  FrameReader reader(frame);
  if (!reader.ReadHeader(header).ok()) return std::nullopt;
  const absl::StatusOr<Fragments> fragments = reader.ReadValues(values.size());
  if (!fragments.ok()) return std::nullopt;
  fragments->CopyTo(values.data());
  const auto* first = reinterpret_cast<const char*>(values.data());
  return Contents{header.SerializeAsString(), {first, first + values.size()}};
}

template <typename Message, typename Header>
void Check(std::string_view bytes, size_t slice_size, size_t count) {
  Header header;
  std::vector<std::byte> values(count);
  const std::optional<Contents> whole = Read(Sliced(bytes, bytes.size()), header, values);
  Require(Read(Sliced(bytes, slice_size), header, values) == whole,
          "where a frame is cut makes no difference");
  if (!whole) return;

  // Generated code is stricter about padded varints.
  if (Message message; message.ParseFromArray(bytes.data(), bytes.size())) {
    Require(Contents{message.header().SerializeAsString(), message.values()} == whole,
            "generated code reads the same");
  }
  Header header_again;
  std::vector<std::byte> values_again(count);
  Require(Read(MakeFrame(header, values, nullptr), header_again, values_again) == whole,
          "what MakeFrame writes is read back");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < 2) return 0;
  const std::string_view bytes(reinterpret_cast<const char*>(data + 2), size - 2);
  Check<v1::PushRequest, v1::PushHeader>(bytes, data[0] + 1, data[1]);
  Check<v1::PullResponse, v1::PullHeader>(bytes, data[0] + 1, data[1]);
  return 0;
}

}  // namespace gradsum::test
