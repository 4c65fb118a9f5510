#include "common/wire/control_stream.h"

#include <algorithm>

#include <absl/time/clock.h>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/wire/client_stream.h"
#include "gradsum/v1/coordinator.grpc.pb.h"

namespace gradsum {
namespace {

absl::Status AwaitServer(grpc::Channel& channel, const Address& address, absl::Duration timeout) {
  const std::atomic<bool> never = false;
  const absl::Duration patience = std::min(timeout, absl::Seconds(1));
  if (AwaitConnection(channel, address, patience, never).ok()) return absl::OkStatus();
  LogInfo(absl::StrCat("waiting for a server at ", address.ToString()));
  if (AwaitConnection(channel, address, timeout - patience, never).ok()) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(
      "no server answered at ", address.ToString(), " within ", absl::FormatDuration(timeout),
      "; check that it is running and that its --listen address can be reached from here"));
}

}  // namespace

absl::StatusOr<CoordinatorContact> DialCoordinator(const Address& address, absl::Duration timeout) {
  CoordinatorContact contact{.channel = MakeChannel(address)};
  GRADSUM_RETURN_IF_ERROR(AwaitServer(*contact.channel, address, timeout));
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + absl::Seconds(30)));
  const grpc::Status status = v1::CoordinatorService::NewStub(contact.channel)
                                  ->Introduce(&context, v1::IntroduceRequest(), &contact.job);
  if (status.error_code() == grpc::StatusCode::UNIMPLEMENTED) {
    return BadInput(address.ToString(), " is not a job's server; give the --listen address of ",
                    "the server that was started with the job file");
  }
  if (status.ok()) return contact;
  return absl::UnavailableError(
      absl::StrCat("lost the server at ", address.ToString(), ": ", status.error_message()));
}

std::unique_ptr<WorkStream> OpenWorkStream(const std::shared_ptr<grpc::Channel>& channel) {
  auto stream = std::make_unique<ClientStream<v1::WorkResponse, v1::WorkRequest>>(channel);
  stream->Start("/gradsum.v1.CoordinatorService/Work");
  return stream;
}

std::unique_ptr<ServeStream> OpenServeStream(const std::shared_ptr<grpc::Channel>& channel) {
  auto stream = std::make_unique<ClientStream<v1::ServeResponse, v1::ServeRequest>>(channel);
  stream->Start("/gradsum.v1.CoordinatorService/Serve");
  return stream;
}

}  // namespace gradsum
