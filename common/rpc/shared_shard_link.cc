#include "common/rpc/shared_shard_link.h"

#include <optional>
#include <thread>
#include <utility>

#include <absl/synchronization/mutex.h>
#include <absl/synchronization/notification.h>

#include "common/base/status.h"
#include "common/protocol/socket_stream.h"
#include "common/rpc/await_server.h"
#include "common/rpc/channel.h"
#include "common/rpc/client_stream.h"
#include "common/rpc/handover.h"
#include "gradsum/v1/shard.grpc.pb.h"

namespace gradsum {
namespace {

using Call = ClientStream<v1::MapMemoryResponse, v1::MapMemoryRequest>;
// The shard sends nothing back on the push stream.
using Pushes = SocketStream<v1::SharedPush, v1::SharedPush>;
using Pulls = SocketStream<v1::SharedPullProgress, v1::SharedPull>;

class SharedShardLink final : public ShardLink {
 public:
  SharedShardLink(const ShardContact& contact, Layout layout, int shard,
                  std::shared_ptr<SharedMemory> memory, std::unique_ptr<ShardLink> remote)
      : contact_(contact),
        layout_(std::move(layout)),
        shard_(shard),
        memory_(std::move(memory)),
        remote_(std::move(remote)),
        call_(std::make_unique<Call>(MakeChannel(contact.address, contact.network),
                                     contact.network.credentials)) {}
  ~SharedShardLink() override { Close(); }

  absl::Status Connect(absl::Duration timeout) override {
    // The gRPC link says why if the shard can't be reached or refuses this worker.
    GRADSUM_RETURN_IF_ERROR(remote_->Connect(timeout));
    std::optional<HandoverSockets> sockets = MapMemory();
    absl::MutexLock lock(&mutex_);
    if (!sockets || closed_) {
      call_.reset();
      return absl::OkStatus();
    }
    pushes_ = std::make_unique<Pushes>(std::move(sockets->pushes));
    pulls_ = std::make_unique<Pulls>(std::move(sockets->pulls));
    // The sockets alone would not show that the shard is frozen.
    watcher_ = std::jthread([this] {
      ending_ = call_->Ending();
      ended_.Notify();
      pushes_->Close();
      pulls_->Close();
    });
    return absl::OkStatus();
  }

  absl::Status Push(v1::PushHeader header, Bytes values) override {
    if (uses_network()) return remote_->Push(std::move(header), values);
    v1::SharedPush push;
    *push.mutable_header() = std::move(header);
    push.set_offset(values.data() - memory_->bytes().data());
    absl::MutexLock turn(&pushing_);
    return pushes_->Write(push) ? absl::OkStatus() : Broken();
  }

  absl::Status CheckPushes() override {
    return uses_network() ? remote_->CheckPushes() : absl::OkStatus();
  }

  absl::StatusOr<bool> Pull(uint64_t version, PullForm form, ChunkSink& sink) override {
    if (uses_network()) return remote_->Pull(version, form, sink);
    v1::SharedPull pull;
    pull.mutable_request()->set_version(version);
    pull.mutable_request()->set_form(form);
    pull.set_offset(sink.PlaceFor(0).data() - memory_->bytes().data());
    if (!pulls_->Write(pull)) return Broken();
    v1::SharedPullProgress progress;
    for (int64_t place = 0; place < layout_.ChunksOn(shard_); ++place) {
      while (place >= progress.chunks()) {
        if (!pulls_->Read(progress)) return Broken();
        if (progress.superseded()) return false;
      }
      GRADSUM_RETURN_IF_ERROR(sink.Filled(layout_.placement().PartAt(shard_, place)));
    }
    return true;
  }

  int push_threads() const override { return remote_->push_threads(); }
  bool uses_network() const override { return !pushes_; }

  void Close() override {
    remote_->Close();
    absl::MutexLock lock(&mutex_);
    closed_ = true;
    if (call_) call_->Close();
  }

 private:
  std::optional<HandoverSockets> MapMemory() {
    call_->Start(&v1::ShardService::Stub::MapMemory);
    v1::MapMemoryRequest request;
    request.set_incarnation(contact_.incarnation);
    v1::MapMemoryResponse response;
    if (!call_->Write(request) || !call_->Read(response)) return std::nullopt;
    absl::StatusOr<HandoverSockets> sockets = HandOverMemory(response.socket(), memory_->fd());
    if (!sockets.ok() || !call_->Read(response)) return std::nullopt;
    return *std::move(sockets);
  }

  // The shard closes the sockets only just before it ends the call.
  absl::Status Broken() const {
    ended_.WaitForNotification();
    return AtShard(ending_, shard_, contact_);
  }

  const ShardContact contact_;
  const Layout layout_;
  const int shard_;
  const std::shared_ptr<SharedMemory> memory_;
  const std::unique_ptr<ShardLink> remote_;

  // Keeps Close from racing with Connect's changes to the other members.
  absl::Mutex mutex_;
  bool closed_ = false;
  // The call's keepalive tells each side when the other is frozen.
  std::unique_ptr<Call> call_;
  absl::Mutex pushing_;
  std::unique_ptr<Pushes> pushes_;
  std::unique_ptr<Pulls> pulls_;
  absl::Status ending_;
  absl::Notification ended_;
  std::jthread watcher_;
};

}  // namespace

std::unique_ptr<ShardLink> MakeSharedShardLink(const ShardContact& contact, const Layout& layout,
                                               int shard, std::shared_ptr<SharedMemory> memory,
                                               std::unique_ptr<ShardLink> remote) {
  return std::make_unique<SharedShardLink>(contact, layout, shard, std::move(memory),
                                           std::move(remote));
}

}  // namespace gradsum
