#include "server/shard_member.h"

#include <utility>

#include "common/base/log.h"
#include "common/step/protocol.h"
#include "common/tensor/compute_threads.h"

namespace gradsum {

absl::Status ShardMember::Run(std::unique_ptr<ServeStream> stream, v1::ShardHello hello) {
  {
    absl::MutexLock lock(&mutex_);
    stream_ = stream.get();
  }
  v1::ServeRequest request;
  hello.set_protocol(kProtocolVersion);
  *request.mutable_hello() = std::move(hello);
  Send(request);

  absl::Status status = Serve(*stream);
  stream->Close();
  absl::MutexLock lock(&mutex_);
  stream_ = nullptr;
  if (shard_) shard_->Close();
  return status;
}

std::shared_ptr<Shard> ShardMember::shard() {
  absl::MutexLock lock(&mutex_);
  return shard_;
}

absl::Status ShardMember::Serve(ServeStream& stream) {
  for (v1::ServeResponse response; stream.Read(response);) {
    if (response.has_stop()) return MarkAsFromServer(ToStatus(response.stop()));
    if (response.has_setup()) SetUp(response.setup());
    if (response.has_clip() && shard()) shard()->Clip(response.clip());
  }
  return absl::UnavailableError("lost the connection to the coordinator");
}

void ShardMember::SetUp(const v1::ShardSetup& setup) {
  KeepOperationsOnThisThread();
  auto shard = Shard::Create(setup, gpu_, [this](const auto& report) { Send(report); });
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
