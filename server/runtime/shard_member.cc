#include "server/runtime/shard_member.h"

#include <utility>

#include "common/base/log.h"
#include "common/protocol/protocol.h"
#include "common/tensor/compute_threads.h"

namespace gradsum {

Termination ShardMember::Run(std::unique_ptr<ServeStream> stream, v1::ShardHello hello) {
  v1::ServeRequest request;
  hello.set_protocol(kProtocolVersion);
  *request.mutable_hello() = std::move(hello);
  stream->Write(request);
  {
    absl::MutexLock lock(&mutex_);
    stream_ = stream.get();
  }
  Termination termination = Serve(*stream);
  stream->Close();
  std::shared_ptr<Shard> shard;
  {
    absl::MutexLock lock(&mutex_);
    stream_ = nullptr;
    shard = shard_;
  }
  // Not under the lock: a push that holds a chunk may be waiting to send its report.
  if (shard) shard->Close();
  return termination;
}

void ShardMember::Leave() {
  absl::MutexLock lock(&mutex_);
  if (stream_ == nullptr || std::exchange(leaving_, true)) return;
  v1::ServeRequest request;
  request.mutable_leave();
  stream_->Write(request);
}

std::shared_ptr<Shard> ShardMember::shard() {
  absl::MutexLock lock(&mutex_);
  return shard_;
}

Termination ShardMember::Serve(ServeStream& stream) {
  bool finishing = false;
  for (v1::ServeResponse order; stream.Read(order);) {
    if (order.has_stop()) return {MarkAsFromServer(ToStatus(order.stop()))};
    if (order.has_rejoin()) return {absl::UnavailableError(order.rejoin().reason()), true};
    finishing = finishing || order.has_finishing();
    if (const std::shared_ptr<Shard> set_up = shard()) {
      set_up->Obey(order);
    } else if (order.has_setup()) {
      SetUp(order.setup());
    }
  }
  return {absl::UnavailableError("lost the connection to the coordinator"), true, finishing};
}

void ShardMember::SetUp(const v1::ShardSetup& setup) {
  KeepOperationsOnThisThread();
  auto shard = Shard::Create(setup, device_, [this](const auto& report) { Send(report); });
  v1::ServeRequest answer;
  if (shard.ok()) {
    absl::MutexLock lock(&mutex_);
    shard_ = *std::move(shard);
    answer.mutable_done();
  } else {
    *answer.mutable_failure() = ToOutcome(shard.status());
  }
  Send(answer);
}

void ShardMember::Send(const v1::ServeRequest& request) {
  // A failed write shows up as the end of the stream in Serve.
  absl::MutexLock lock(&mutex_);
  if (stream_ != nullptr) stream_->Write(request);
}

}  // namespace gradsum
