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

// The client's end of a two-way gRPC call, on which one thread may read while another writes.
template <typename In, typename Out>
class ClientStream final : public MessageStream<In, Out> {
 public:
  using Call = std::unique_ptr<grpc::ClientReaderWriter<Out, In>>;

  ClientStream(std::shared_ptr<grpc::Channel> channel, const Credentials& credentials)
      : channel_(std::move(channel)) {
    credentials.Sign(context_);
  }

  // `method` is a generated stub's.
  template <typename Stub>
  void Start(Call (Stub::*method)(grpc::ClientContext*)) {
    const auto stub = std::make_shared<Stub>(channel_);
    stub_ = stub;
    call_ = (*stub.*method)(&context_);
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
  std::shared_ptr<void> stub_;
  // Cancels the call on destruction.
  grpc::ClientContext context_;
  Call call_;
};

}  // namespace gradsum
