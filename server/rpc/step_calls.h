#pragma once

#include <atomic>
#include <optional>

#include <grpcpp/support/byte_buffer.h>

#include "gradsum/v1/shard.pb.h"
#include "server/rpc/shard_call.h"

// The calls that carry a training step. shard.proto describes them.

namespace gradsum {

class PushCall final : public ShardCall<grpc::ByteBuffer, grpc::ByteBuffer> {
 private:
  absl::Status OnRead(grpc::ByteBuffer frame) override;
  void NoteReleased();

  absl::Mutex mutex_;
  // How many frames the shard still needs.
  int held_ ABSL_GUARDED_BY(mutex_) = 0;
};

class PullCall final : public ShardCall<grpc::ByteBuffer, grpc::ByteBuffer> {
 private:
  absl::Status OnRead(grpc::ByteBuffer message) override;
  void OnWritten() override;
  void AskForNextChunk();
  void Send(const v1::PullRequest& request, std::optional<Bytes> values);

  absl::Mutex mutex_;
  // The request that is being answered, with `first` moved on to its next chunk.
  std::optional<v1::PullRequest> request_ ABSL_GUARDED_BY(mutex_);
  // A chunk is being asked for or written.
  bool is_sending_ ABSL_GUARDED_BY(mutex_) = false;
};

class ExchangeCall final : public ShardCall<v1::ExchangeRequest, v1::ExchangeResponse> {
 private:
  absl::Status OnRead(v1::ExchangeRequest request) override;
  void OnWritten() override { --unanswered_; }

  std::atomic<int> unanswered_ = 0;
};

}  // namespace gradsum
