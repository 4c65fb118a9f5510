#pragma once

#include <memory>
#include <utility>

#include <absl/status/status.h>
#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/support/sync_stream.h>

#include "common/base/message_stream.h"
#include "common/rpc/credentials.h"
#include "common/rpc/rpc_status.h"

namespace gradsum {

// The client's end of a two-way gRPC call. In and Out are messages, or grpc::ByteBuffer for frames.
template <typename In, typename Out>
class ClientStream final : public MessageStream<In, Out> {
 public:
  ClientStream(std::shared_ptr<grpc::Channel> channel, const Credentials& credentials)
      : channel_(std::move(channel)) {
    credentials.Sign(context_);
  }

  // `method` must outlive the stream. This is what a generated stub does, but generated stubs
  // have no blocking calls on raw buffers.
  void Start(const char* method) {
    call_.reset(grpc::internal::ClientReaderWriterFactory<Out, In>::Create(
        channel_.get(), {method, grpc::internal::RpcMethod::BIDI_STREAMING}, &context_));
  }

  bool Read(In& message) override { return call_->Read(&message); }
  bool Write(const Out& message) override { return call_->Write(message); }
  void Close() override { context_.TryCancel(); }

  // Waits for the stream to end, and says why it did. Call it once, on the reading thread.
  absl::Status Ending() {
    for (In unread; call_->Read(&unread);) {
    }
    const grpc::Status status = call_->Finish();
    return status.ok() ? absl::UnavailableError("the stream ended") : FromRpc(status);
  }

 private:
  std::shared_ptr<grpc::Channel> channel_;
  // Cancels the call on destruction.
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<Out, In>> call_;
};

}  // namespace gradsum
