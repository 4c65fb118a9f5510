#pragma once

#include <atomic>
#include <memory>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "common/wire/address.h"

namespace grpc {
class Channel;
class ServerBuilder;
}  // namespace grpc

namespace gradsum {

// The largest message on any stream. It bounds the buffers that one step's forward can change.
inline constexpr int kMaxMessageBytes = 256 << 20;

// Both ends ping a quiet connection at this interval, and give it up after twice as long again.
inline constexpr absl::Duration kKeepalive = absl::Seconds(5);

// A channel with a TCP connection of its own. It connects on first use.
std::shared_ptr<grpc::Channel> MakeChannel(const Address& address,
                                           absl::Duration keepalive = kKeepalive);

// Waits until `channel`, which leads to `address`, is connected, or `cancelled` is set.
absl::Status AwaitConnection(grpc::Channel& channel, const Address& address, absl::Duration timeout,
                             const std::atomic<bool>& cancelled);

// The server's side of MakeChannel's settings.
void ConfigureServer(grpc::ServerBuilder& builder, absl::Duration keepalive = kKeepalive);

}  // namespace gradsum
