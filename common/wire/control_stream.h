#pragma once

#include <memory>

#include "common/base/message_stream.h"
#include "common/wire/channel.h"
#include "gradsum/v1/coordinator.pb.h"
#include "gradsum/v1/status.pb.h"

namespace gradsum {

// How long a member that lost its server after the last step waits to see whether it comes back.
inline constexpr absl::Duration kTimeForLastReply = absl::Seconds(10);

struct CoordinatorContact {
  Address address;
  // With the job's peer timeout.
  Network network;
  v1::IntroduceResponse job;
};

// Finds a coordinator that may not have started yet, saying so if it has to wait. Fails with
// kDeadlineExceeded if there is none in time, and with kCancelled on a stop signal.
absl::StatusOr<CoordinatorContact> DialCoordinator(const Address& address,
                                                   const Credentials& credentials,
                                                   absl::Duration timeout);

absl::StatusOr<v1::JobStatus> AskForStatus(const CoordinatorContact& contact);

// A member's stream to the coordinator. It is in the job until the stream is closed or destroyed.
using WorkStream = MessageStream<v1::WorkResponse, v1::WorkRequest>;
using ServeStream = MessageStream<v1::ServeResponse, v1::ServeRequest>;

std::unique_ptr<WorkStream> OpenWorkStream(const CoordinatorContact& contact);
std::unique_ptr<ServeStream> OpenServeStream(const CoordinatorContact& contact);

}  // namespace gradsum
