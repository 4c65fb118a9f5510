#pragma once

#include <cstdint>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "common/base/bytes.h"
#include "gradsum/v1/shard.pb.h"

namespace gradsum {

using PullForm = v1::PullRequest::Form;

// Where pulled weights go. A link with several connections fills different chunks at once.
class ChunkSink {
 public:
  virtual ~ChunkSink() = default;

  // Room for the chunk, of just the size that it has in the pull's format.
  virtual MutableBytes PlaceFor(int64_t chunk) = 0;
  virtual absl::Status Filled(int64_t chunk) = 0;
};

// The transport between a worker and one shard. One thread may push while another pulls.
class ShardLink {
 public:
  virtual ~ShardLink() = default;

  // Call this first. Fails with kDeadlineExceeded if the shard can't be reached in time. Here and
  // below, kUnavailable means a broken connection or a shard that has started over.
  virtual absl::Status Connect(absl::Duration timeout) = 0;

  // Sends one chunk. Blocks while the shard is behind. `values` may still be read afterwards, until
  // the attempt is committed or dropped.
  virtual absl::Status Push(v1::PushHeader header, Bytes values) = 0;

  // Fails if something that Push has taken may have been lost. Nothing else would show that before
  // the next push, which never comes while the step waits for this one.
  virtual absl::Status CheckPushes() { return absl::OkStatus(); }

  // Fetches the shard's chunks of `version`, each as soon as it exists. Returns false if the
  // version was dropped or replaced before all had come.
  virtual absl::StatusOr<bool> Pull(uint64_t version, PullForm form, ChunkSink& sink) = 0;

  // How many threads may push at once, and are worth having.
  virtual int push_threads() const { return 1; }
  // Valid after Connect.
  virtual bool uses_network() const { return false; }

  // Releases blocked calls, for good. Any thread may call it.
  virtual void Close() = 0;
};

}  // namespace gradsum
