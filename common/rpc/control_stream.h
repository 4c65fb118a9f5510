#pragma once

#include <cstdint>
#include <memory>

#include <absl/status/statusor.h>

#include "common/base/message_stream.h"
#include "common/rpc/channel.h"
#include "gradsum/v1/coordinator.pb.h"
#include "gradsum/v1/status.pb.h"

namespace gradsum {

// How long a member that lost its server after the last step waits to see whether it comes back.
inline constexpr absl::Duration kTimeForLastReply = absl::Seconds(10);

struct CoordinatorContact {
  Address address;
  // With the job's peer timeout, and the credentials that its server accepts.
  Network network;
  v1::IntroduceResponse job;
};

// Finds a coordinator that may not have started yet, and logs any wait. Fails with
// kDeadlineExceeded if there is none in time, and with kCancelled on a stop signal. A member that
// has served a run passes its `run_id`, and then waits while another run's server has the address.
absl::StatusOr<CoordinatorContact> DialCoordinator(const Address& address,
                                                   const Credentials& credentials,
                                                   absl::Duration timeout, uint64_t run_id = 0);

absl::StatusOr<v1::JobStatus> AskForStatus(const CoordinatorContact& contact);

// A member's stream to the coordinator. The member is in the job until the stream ends.
using WorkStream = MessageStream<v1::WorkResponse, v1::WorkRequest>;
using ServeStream = MessageStream<v1::ServeResponse, v1::ServeRequest>;

std::unique_ptr<WorkStream> OpenWorkStream(const CoordinatorContact& contact);
std::unique_ptr<ServeStream> OpenServeStream(const CoordinatorContact& contact);

}  // namespace gradsum
