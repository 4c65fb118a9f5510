#include "common/rpc/frame.h"

#include <algorithm>
#include <bit>
#include <string>
#include <utility>

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

namespace gradsum {
namespace {

static_assert(std::endian::native == std::endian::little);

// Field number << 3 | "length-delimited".
constexpr uint32_t kHeaderTag = 1 << 3 | 2;
constexpr uint32_t kValuesTag = 2 << 3 | 2;

using Owner = std::shared_ptr<const void>;

}  // namespace

grpc::ByteBuffer MakeFrame(const google::protobuf::MessageLite& header, Bytes values, Owner owner) {
  std::string prefix;
  {
    google::protobuf::io::StringOutputStream sink(&prefix);
    google::protobuf::io::CodedOutputStream output(&sink);
    output.WriteTag(kHeaderTag);
    output.WriteVarint64(header.ByteSizeLong());
    header.SerializeWithCachedSizes(&output);
    output.WriteTag(kValuesTag);
    output.WriteVarint64(values.size());
  }
  const grpc::Slice slices[] = {
      grpc::Slice(prefix),
      grpc::Slice(
          const_cast<std::byte*>(values.data()), values.size(),
          [](void* held) { delete static_cast<Owner*>(held); }, new Owner(std::move(owner)))};
  return {slices, values.empty() ? 1U : 2U};
}

absl::Status FrameReader::ReadHeader(google::protobuf::MessageLite& header) {
  int size = 0;
  std::string bytes;
  if (input_.ReadTag() == kHeaderTag && input_.ReadVarintSizeAsInt(&size) &&
      input_.ReadString(&bytes, size) && header.ParseFromString(bytes)) {
    return absl::OkStatus();
  }
  return absl::DataLossError("a frame has a damaged header");
}

absl::StatusOr<Fragments> FrameReader::ReadValues(size_t size) {
  int stated = 0;
  if (input_.ReadTag() != kValuesTag || !input_.ReadVarintSizeAsInt(&stated) ||
      std::cmp_not_equal(stated, size) || frame_.Length() - input_.CurrentPosition() != size ||
      !frame_.Dump(&slices_).ok()) {
    return absl::DataLossError("a frame's values don't have the size of its chunk");
  }
  Fragments values;
  size_t prefix = input_.CurrentPosition();
  for (const grpc::Slice& slice : slices_) {
    const size_t skipped = std::min(prefix, slice.size());
    prefix -= skipped;
    values.Append(
        {reinterpret_cast<const std::byte*>(slice.begin()) + skipped, slice.size() - skipped});
  }
  return values;
}

}  // namespace gradsum
