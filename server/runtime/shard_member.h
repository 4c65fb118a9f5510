#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <absl/synchronization/mutex.h>

#include "common/protocol/protocol.h"
#include "common/rpc/control_stream.h"
#include "server/shard/shard.h"

namespace gradsum {

// A shard's side of the conversation with the coordinator. Thread-safe.
class ShardMember {
 public:
  // Joins an incarnation of the job and serves it to the end, then closes the shard. Call it once.
  Termination Run(std::unique_ptr<ServeStream> stream, v1::ShardHello hello);

  // Asks the coordinator to save the shard's state and let it go. Repeats do nothing.
  void Leave();

  // Null until the coordinator has set up the shard.
  std::shared_ptr<Shard> shard();

 private:
  Termination Serve(ServeStream& stream);
  void SetUp(const v1::ShardSetup& setup);
  void Send(const v1::ServeRequest& request);

  absl::Mutex mutex_;
  std::shared_ptr<Shard> shard_ ABSL_GUARDED_BY(mutex_);
  // Null outside Run.
  ServeStream* stream_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool leaving_ ABSL_GUARDED_BY(mutex_) = false;
};

struct JoinOptions {
  Address coordinator;
  // By default a free port: on loopback if the coordinator listens there, else on every address.
  std::optional<Address> listen;
  // Where workers find this shard. By default where it listens.
  std::optional<Address> advertise;
  absl::Duration connect_timeout;
  Credentials credentials;
  // Told whether the shard is in touch with the coordinator.
  std::function<void(bool)> set_ready;
};

// Serves as one more shard of a job until it ends, starting afresh whenever the job does.
absl::Status RunJoinedShard(const JoinOptions& options);

}  // namespace gradsum
