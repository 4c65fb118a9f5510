#pragma once

#include <cstddef>
#include <cstdint>

#include <absl/status/status.h>

// What a member may send the coordinator. docs/security.md lists these for users.

namespace gradsum {

namespace v1 {
class WorkRequest;
}

// The most workers in a job, and also the most shards.
inline constexpr int kMaxMembers = 4096;
inline constexpr int kMaxDevices = 1024;
// In a data set or an epoch. Far enough below 2^63 that sums of positions can't overflow.
inline constexpr int64_t kMaxSamples = int64_t{1} << 48;
// The longest name of a host, device, tensor, layer, loss or metric.
inline constexpr size_t kMaxNameBytes = 1024;
// The most losses in one report, and also the most metrics.
inline constexpr int kMaxTerms = 4096;
inline constexpr int kMaxTensors = 1 << 20;
inline constexpr int kMaxDimensions = 64;
// More warnings are left out, and a longer warning or error is cut.
inline constexpr int kMaxWarnings = 64;
inline constexpr size_t kMaxTextBytes = 64 << 10;

// The total size of the state outside the state_dict, which a checkpoint keeps in its manifest.
inline constexpr size_t kMaxAttributeBytes = 16 << 20;
// In one request. A larger exchange is made in pieces.
inline constexpr int kMaxExchangeValues = 1 << 13;
// What the step may gather from a whole batch, and the room for that in one message.
inline constexpr int64_t kMaxGatherBytes = 192 << 20;
inline constexpr int64_t kMaxGatherMessageBytes = 250 << 20;
// The total size of a stream's bookmarks, which a checkpoint keeps in its manifest.
inline constexpr int64_t kMaxBookmarkBytes = 16 << 20;

// The size of the rows and ids that one lookup or push has for one shard.
inline constexpr int64_t kMaxRowBytes = 250 << 20;
constexpr int64_t RowMessageBytes(int64_t rows, int64_t width) { return rows * (8 + 4 * width); }

// Checks what can be checked without knowing the job. The error reads as "it sent ...".
absl::Status CheckLimits(const v1::WorkRequest& request);

}  // namespace gradsum
