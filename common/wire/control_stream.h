#pragma once

#include <memory>

#include "common/base/message_stream.h"
#include "common/wire/channel.h"
#include "gradsum/v1/coordinator.pb.h"

namespace gradsum {

struct CoordinatorContact {
  std::shared_ptr<grpc::Channel> channel;
  v1::IntroduceResponse job;
};

// Connects to a coordinator that may not have started yet, saying so if it has to wait.
absl::StatusOr<CoordinatorContact> DialCoordinator(const Address& address, absl::Duration timeout);

// A member's stream to the coordinator. It is in the job until the stream is closed or destroyed.
using WorkStream = MessageStream<v1::WorkResponse, v1::WorkRequest>;
using ServeStream = MessageStream<v1::ServeResponse, v1::ServeRequest>;

std::unique_ptr<WorkStream> OpenWorkStream(const std::shared_ptr<grpc::Channel>& channel);
std::unique_ptr<ServeStream> OpenServeStream(const std::shared_ptr<grpc::Channel>& channel);

}  // namespace gradsum
