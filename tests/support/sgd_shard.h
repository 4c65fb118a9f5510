#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "common/rpc/shard_link.h"
#include "server/shard/blocking_calls.h"
#include "tests/support/protos.h"

namespace gradsum::test {

// The only shard of one tensor, trained by SGD with a learning rate of 1.
inline std::shared_ptr<Shard> MakeSgdShard(int64_t size, int64_t chunk_size,
                                           Shard::Reporter reporter, const std::string& more = "") {
  auto setup =
      Proto<v1::ShardSetup>("optimizer {algorithm: ALGORITHM_SGD defaults {lr: 1}} ", more);
  *setup.mutable_partition() = FlatPartition({size}, 1, chunk_size);
  return *Shard::Create(setup, std::move(reporter));
}

inline v1::PushHeader Header(int attempt, int base, int64_t chunk, int rank = 0, int shares = 1) {
  return Proto<v1::PushHeader>("attempt: ", attempt, " base: ", base, " chunk: ", chunk,
                               " rank: ", rank, " shares: ", shares, " lr_factor: 1 used: '\\1'");
}

inline std::vector<float> FloatsIn(Bytes bytes) {
  std::vector<float> values(bytes.size() / sizeof(float));
  std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

struct VectorSink final : ChunkSink {
  VectorSink(int64_t size, int64_t chunk_size) : values(size), chunk_size(chunk_size) {}
  MutableBytes PlaceFor(int64_t chunk) override {
    return MutableBytesOf(absl::MakeSpan(values).subspan(chunk * chunk_size, chunk_size));
  }
  absl::Status Filled(int64_t /*chunk*/) override {
    ++filled;
    return absl::OkStatus();
  }

  std::vector<float> values;
  int64_t chunk_size;
  std::atomic<int> filled = 0;
};

}  // namespace gradsum::test
