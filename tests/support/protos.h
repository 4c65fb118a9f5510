#pragma once

#include <string>

#include <absl/strings/str_cat.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include "gradsum/v1/model.pb.h"

namespace gradsum::test {

// A message from Protobuf's text format, with the pieces joined.
template <typename Message, typename... Pieces>
Message Proto(const Pieces&... pieces) {
  Message message;
  const std::string text = absl::StrCat(pieces...);
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

// Flat float parameters named p0, p1 and so on.
inline v1::Partition FlatPartition(std::initializer_list<int64_t> sizes, int shards,
                                   int64_t chunk_size) {
  v1::Partition partition;
  partition.set_shards(shards);
  partition.set_chunk_size(chunk_size);
  for (const int64_t size : sizes) {
    v1::Schema& schema = *partition.mutable_schema();
    const std::string name = absl::StrCat("p", schema.parameters_size());
    v1::TensorSpec& spec = *schema.add_parameters();
    spec.add_names(name);
    spec.add_shape(size);
    spec.set_dtype(v1::DTYPE_F32);
  }
  return partition;
}

}  // namespace gradsum::test
