#include "server/rpc/step_calls.h"

#include <algorithm>
#include <utility>

#include "common/rpc/frame.h"

namespace gradsum {
namespace {

// One frame of a call is received while another is summed. With no limit, a worker whose gradient
// has to wait its turn would fill the shard's memory.
constexpr int kMostHeldFrames = 2;
// A worker has one exchange open, and a few that it gave up before the shard heard of the drop.
constexpr int kMostUnanswered = 64;

}  // namespace

absl::Status PushCall::OnRead(grpc::ByteBuffer frame) {
  const auto reader = std::make_shared<FrameReader>(frame);
  v1::PushHeader header;
  GRADSUM_RETURN_IF_ERROR(reader->ReadHeader(header));
  GRADSUM_RETURN_IF_ERROR(CheckIncarnation(*shard(), header.incarnation()));
  GRADSUM_ASSIGN_OR_RETURN(const size_t bytes, shard()->PushedBytes(header));
  GRADSUM_ASSIGN_OR_RETURN(Fragments values, reader->ReadValues(bytes));
  {
    absl::MutexLock lock(&mutex_);
    if (++held_ < kMostHeldFrames) Read();
  }
  const auto release = [reader, self = Weak<PushCall>().lock()](const void*) {
    self->NoteReleased();
  };
  return shard()->Push(header, std::move(values), {nullptr, release});
}

void PushCall::NoteReleased() {
  absl::MutexLock lock(&mutex_);
  if (held_-- == kMostHeldFrames) Read();
}

absl::Status PullCall::OnRead(grpc::ByteBuffer message) {
  v1::PullRequest request;
  GRADSUM_RETURN_IF_ERROR(
      FromRpc(grpc::SerializationTraits<v1::PullRequest>::Deserialize(&message, &request)));
  GRADSUM_RETURN_IF_ERROR(CheckIncarnation(*shard(), request.incarnation()));
  if (request.first() < 0 || request.first() >= shard()->layout().ChunksOn(shard()->index())) {
    return absl::OutOfRangeError("a pull asks for a chunk that this shard doesn't have");
  }
  bool was_idle = false;
  {
    absl::MutexLock lock(&mutex_);
    if (request_) return absl::FailedPreconditionError("a pull came before the last was answered");
    request_ = std::move(request);
    was_idle = !std::exchange(is_sending_, true);
  }
  // The read also shows if the worker goes away while it waits for a chunk.
  Read();
  if (was_idle) AskForNextChunk();
  return absl::OkStatus();
}

void PullCall::OnWritten() { AskForNextChunk(); }

void PullCall::AskForNextChunk() {
  v1::PullRequest request;
  {
    absl::MutexLock lock(&mutex_);
    is_sending_ = request_.has_value();
    if (!request_) return;
    request = *request_;
  }
  shard()->Pull(request.version(), request.first(), request.form(),
                [weak = Weak<PullCall>(), request](std::optional<Bytes> values) {
                  if (const auto self = weak.lock()) self->Send(request, values);
                });
}

void PullCall::Send(const v1::PullRequest& request, std::optional<Bytes> values) {
  const Layout& layout = shard()->layout();
  v1::PullHeader header;
  header.set_version(request.version());
  header.set_chunk(layout.placement().PartAt(shard()->index(), request.first()));
  header.set_superseded(!values);
  {
    const int64_t next = int64_t{request.first()} + std::max(request.stride(), 1);
    absl::MutexLock lock(&mutex_);
    request_.reset();
    if (values && next < layout.ChunksOn(shard()->index())) {
      request_.emplace(request).set_first(static_cast<int>(next));
    }
  }
  Write(MakeFrame(header, values.value_or(Bytes()), shard()));
}

absl::Status ExchangeCall::OnRead(v1::ExchangeRequest request) {
  GRADSUM_RETURN_IF_ERROR(CheckIncarnation(*shard(), request.incarnation()));
  if (++unanswered_ > kMostUnanswered) {
    return absl::FailedPreconditionError("a worker makes exchanges without reading the answers");
  }
  GRADSUM_RETURN_IF_ERROR(shard()->exchanges().Add(
      std::move(request), [weak = Weak<ExchangeCall>()](const v1::ExchangeResponse& response) {
        if (const auto self = weak.lock()) self->Write(response);
      }));
  Read();
  return absl::OkStatus();
}

}  // namespace gradsum
