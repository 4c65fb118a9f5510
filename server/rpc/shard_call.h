#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include <absl/synchronization/mutex.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>

#include "common/rpc/rpc_status.h"
#include "server/rpc/call_queue.h"
#include "server/rpc/shard_gate.h"

namespace gradsum {

// A shard's end of a two-way call, which holds no thread while it waits. It lives for as long as
// one of its operations is under way, or someone holds it. Thread-safe.
template <typename In, typename Out>
class ShardCall : public std::enable_shared_from_this<ShardCall<In, Out>> {
 public:
  using Stream = grpc::ServerAsyncReaderWriter<Out, In>;

  // Where the calls of one method come from.
  struct Source {
    // Calls the generated service's Request method.
    std::function<void(grpc::ServerContext*, Stream*, void* tag)> request;
    ShardGate gate;
    // See CallQueue::ticket.
    std::shared_ptr<void> ticket;
  };

  // Makes a Call of each call that comes, until the server shuts down.
  template <typename Call>
  static void AcceptAll(const std::shared_ptr<const Source>& source) {
    const std::shared_ptr<ShardCall> call = std::make_shared<Call>();
    call->source_ = source;
    source->request(&call->context_, &call->stream_, CallQueue::Tag([call](bool ok) {
      if (!ok) return;
      AcceptAll<Call>(call->source_);
      absl::StatusOr<std::shared_ptr<Shard>> shard = call->source_->gate.Enter(call->context_);
      if (!shard.ok()) return call->Finish(shard.status());
      call->shard_ = *std::move(shard);
      call->Read();
    }));
  }

  virtual ~ShardCall() = default;

 protected:
  // An error ends the call. To get another message, call Read.
  virtual absl::Status OnRead(In message) = 0;
  virtual void OnWritten() {}

  const std::shared_ptr<Shard>& shard() const { return shard_; }

  // For callbacks that must not keep a cancelled call alive.
  template <typename Call>
  auto Weak() {
    return std::weak_ptr(std::static_pointer_cast<Call>(this->shared_from_this()));
  }

  // One at a time.
  void Read() {
    absl::MutexLock lock(&mutex_);
    if (ending_) return;
    stream_.Read(&incoming_, CallQueue::Tag([self = this->shared_from_this()](bool ok) {
      In message;
      message.Swap(&self->incoming_);
      const absl::Status status = ok ? self->OnRead(std::move(message)) : absl::OkStatus();
      if (!ok || !status.ok()) self->Finish(status);
    }));
  }

  // Messages go out in the order of these calls.
  void Write(Out message) {
    absl::MutexLock lock(&mutex_);
    if (ending_) return;
    outgoing_.push_back(std::move(message));
    if (outgoing_.size() == 1) SendNext();
  }

 private:
  void Finish(const absl::Status& status) {
    absl::MutexLock lock(&mutex_);
    if (ending_) return;
    ending_ = status;
    if (outgoing_.empty()) SendNext();
  }

  // Sends the oldest message, or after the last one the ending.
  void SendNext() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto self = this->shared_from_this();
    if (!outgoing_.empty()) {
      stream_.Write(outgoing_.front(), CallQueue::Tag([self](bool ok) { self->NoteSent(ok); }));
    } else if (ending_) {
      stream_.Finish(ToRpc(*ending_), CallQueue::Tag([self](bool /*ok*/) {}));
    }
  }

  void NoteSent(bool ok) {
    {
      absl::MutexLock lock(&mutex_);
      outgoing_.pop_front();
      if (!ok) {
        outgoing_.clear();
        ending_ = absl::CancelledError();
      }
      SendNext();
    }
    if (ok) OnWritten();
  }

  // First, so that the ticket is returned last.
  std::shared_ptr<const Source> source_;
  grpc::ServerContext context_;
  Stream stream_{&context_};
  std::shared_ptr<Shard> shard_;
  In incoming_;

  absl::Mutex mutex_;
  // The first one is being sent.
  std::deque<Out> outgoing_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> ending_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradsum
