#pragma once

#include <memory>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "common/wire/network.h"

namespace grpc {
class Channel;
class ServerBuilder;
}  // namespace grpc

namespace gradsum {

// The largest message on any stream. It bounds the buffers that one step's forward can change.
inline constexpr int kMaxMessageBytes = 256 << 20;

// A channel with a TCP connection of its own. It connects on first use.
std::shared_ptr<grpc::Channel> MakeChannel(const Address& address, const Network& network);

// Waits until `channel`, which leads to `address`, is connected. Fails with kDeadlineExceeded, also
// once `cancelled` says so, or with kInvalidArgument if the two ends' TLS settings don't fit.
absl::Status AwaitConnection(grpc::Channel& channel, const Address& address,
                             const Credentials& credentials, absl::Duration timeout,
                             absl::FunctionRef<bool()> cancelled);

// The same, with advice for a shard.
absl::Status AwaitShard(grpc::Channel& channel, const ShardContact& contact, absl::Duration timeout,
                        absl::FunctionRef<bool()> cancelled);

// The server's side of MakeChannel's settings.
void ConfigureServer(grpc::ServerBuilder& builder, const Network& network);

}  // namespace gradsum
