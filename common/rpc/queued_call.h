#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <absl/status/status.h>
#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include "common/rpc/credentials.h"
#include "common/rpc/rpc_status.h"

namespace gradsum {

// The client's end of a two-way gRPC call, on a completion queue that the calling thread polls.
// Unlike a ClientStream, it takes grpc::ByteBuffer for frames, and a read can time out. It is for
// one thread at a time, but any may call Close.
template <typename In, typename Out>
class QueuedCall {
 public:
  using Clock = std::chrono::system_clock;

  QueuedCall(std::shared_ptr<grpc::Channel> channel, const Credentials& credentials)
      : stub_(std::move(channel)) {
    credentials.Sign(context_);
  }
  QueuedCall(const QueuedCall&) = delete;
  QueuedCall& operator=(const QueuedCall&) = delete;
  ~QueuedCall() {
    Close();
    Await(read_);
    queue_.Shutdown();
  }

  bool has_started() const { return call_ != nullptr; }

  void Start(const std::string& method) {
    call_ = stub_.PrepareCall(&context_, method, &queue_);
    call_->StartCall(Begin(other_));
    Await(other_);
  }

  // These return false once the call has ended.
  bool Write(const Out& message) {
    call_->Write(message, Begin(other_));
    Await(other_);
    return other_.succeeded;
  }
  bool Read(In& message) { return ReadUntil(Clock::time_point::max(), message).value_or(false); }
  // Nothing if the deadline passed first. The next read then goes on with the same message.
  std::optional<bool> ReadUntil(Clock::time_point deadline, In& message) {
    if (!std::exchange(is_reading_, true)) call_->Read(&incoming_, Begin(read_));
    if (!Await(read_, deadline)) return std::nullopt;
    is_reading_ = false;
    message.Swap(&incoming_);
    incoming_.Clear();
    return read_.succeeded;
  }
  std::optional<bool> TryRead(In& message) { return ReadUntil(Clock::time_point(), message); }

  void Close() { context_.TryCancel(); }

  // Waits for the call to end, and says why it did. Call it once.
  absl::Status Ending() {
    for (In unread; Read(unread);) {
    }
    grpc::Status status;
    call_->Finish(&status, Begin(other_));
    Await(other_);
    return status.ok() ? absl::UnavailableError("the stream ended") : FromRpc(status);
  }

 private:
  struct Operation {
    bool is_open = false;
    bool succeeded = false;
  };

  static void* Begin(Operation& operation) {
    operation.is_open = true;
    return &operation;
  }

  bool Await(const Operation& operation, Clock::time_point deadline = Clock::time_point::max()) {
    while (operation.is_open) {
      void* tag = nullptr;
      bool ok = false;
      if (queue_.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) return false;
      *static_cast<Operation*>(tag) = {.succeeded = ok};
    }
    return true;
  }

  grpc::TemplatedGenericStub<Out, In> stub_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Out, In>> call_;
  In incoming_;
  bool is_reading_ = false;
  Operation read_;
  Operation other_;
};

}  // namespace gradsum
