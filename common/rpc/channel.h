#pragma once

#include <memory>

#include "common/rpc/network.h"

namespace grpc {
class Channel;
class ServerBuilder;
}  // namespace grpc

namespace gradsum {

// The largest message on any stream. It bounds the buffers that one step's forward can change.
inline constexpr int kMaxMessageBytes = 256 << 20;

// For a process that is only a client. Call it before any other use of gRPC. Each thread then reads
// its own connection, where by default one thread reads for all, and wakes two others each time.
void PollConnectionsSeparately();

// A channel with a TCP connection of its own. It connects on first use.
std::shared_ptr<grpc::Channel> MakeChannel(const Address& address, const Network& network);

// The server's side of MakeChannel's settings.
void ConfigureServer(grpc::ServerBuilder& builder, const Network& network);

}  // namespace gradsum
