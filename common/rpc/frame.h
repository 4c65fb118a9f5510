#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include <absl/status/statusor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/message_lite.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include "common/base/fragments.h"

// A frame is a Protobuf message with a header as field 1 and values as field 2, in that
// order. Generated code would copy the values twice at each end.

namespace gradsum {

inline constexpr char kPushMethod[] = "/gradsum.v1.ShardService/Push";
inline constexpr char kPullMethod[] = "/gradsum.v1.ShardService/Pull";

// Refers to `values` without copying them, and holds `owner` for as long as gRPC does.
grpc::ByteBuffer MakeFrame(const google::protobuf::MessageLite& header, Bytes values,
                           std::shared_ptr<const void> owner);

// Reads a frame in two steps, so that the header can decide where the values go.
class FrameReader {
 public:
  explicit FrameReader(const grpc::ByteBuffer& frame)
      : frame_(frame), bytes_(&frame_), input_(&bytes_) {}

  absl::Status ReadHeader(google::protobuf::MessageLite& header);

  // The values where they lie, for as long as this object lives. Fails unless the rest of the frame
  // is exactly `size` bytes.
  absl::StatusOr<Fragments> ReadValues(size_t size);

 private:
  // A copy shares the bytes.
  grpc::ByteBuffer frame_;
  grpc::ProtoBufferReader bytes_;
  google::protobuf::io::CodedInputStream input_;
  std::vector<grpc::Slice> slices_;
};

}  // namespace gradsum
