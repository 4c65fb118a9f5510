#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "common/rpc/network.h"

namespace gradsum::bench {

// The gradient of a model with about 10M parameters, in the shards' default chunks.
inline constexpr int64_t kChunkFloats = 1 << 16;
inline constexpr int64_t kChunks = 160;
inline constexpr int64_t kChunkBytes = kChunkFloats * sizeof(float);

// One way to send an array to another process on loopback, and get as many bytes back meanwhile.
// Its two ends run in different processes, which exit without cleaning up. Methods throw.
class Transport {
 public:
  virtual ~Transport() = default;

  // Serves on other threads, and returns the port.
  virtual int Listen() = 0;
  virtual void Connect(int port) = 0;
  virtual void RoundTrip() = 0;

 protected:
  std::vector<float> outgoing_ = std::vector<float>(kChunks * kChunkFloats, 1);
  std::vector<float> incoming_ = std::vector<float>(kChunks * kChunkFloats);
};

// Receives into arrays, and sends each chunk back from there.
std::unique_ptr<Transport> MakeTcp();
// Sends each message back as it came, and never reads its bytes.
std::unique_ptr<Transport> MakeBareGrpc(const Network& network);
// A worker's link and a shard, which only sums or else runs AdamW.
std::unique_ptr<Transport> MakeGradsum(const Network& network, int connections, bool sums_only);

}  // namespace gradsum::bench
