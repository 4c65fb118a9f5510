#include "common/wire/control_stream.h"

#include <algorithm>

#include <absl/time/clock.h>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"
#include "common/wire/client_stream.h"
#include "gradsum/v1/coordinator.grpc.pb.h"
#include "gradsum/v1/status.grpc.pb.h"

namespace gradsum {
namespace {

// kUnavailable or kDeadlineExceeded if it is worth trying again.
absl::Status Introduce(CoordinatorContact& contact, absl::Duration timeout) {
  const Credentials& credentials = contact.network.credentials;
  const auto channel = MakeChannel(contact.address, contact.network);
  GRADSUM_RETURN_IF_ERROR(AwaitConnection(*channel, contact.address, credentials, timeout,
                                          [] { return StopSignal() != 0; }));
  grpc::ClientContext call;
  credentials.Sign(call);
  call.set_deadline(absl::ToChronoTime(absl::Now() + contact.network.peer_timeout));
  absl::Status status = FromRpc(v1::CoordinatorService::NewStub(channel)->Introduce(
      &call, v1::IntroduceRequest(), &contact.job));
  if (absl::IsUnimplemented(status)) {
    return BadInput(contact.address.ToString(), " is not a job's server; give the --listen ",
                    "address of the server that was started with the job file");
  }
  if (absl::IsUnauthenticated(status)) {
    return BadInput("the server at ", contact.address.ToString(),
                    " refused this process: ", status.message());
  }
  return status;
}

template <typename In, typename Out>
std::unique_ptr<MessageStream<In, Out>> Open(const CoordinatorContact& contact,
                                             const char* method) {
  auto stream = std::make_unique<ClientStream<In, Out>>(
      MakeChannel(contact.address, contact.network), contact.network.credentials);
  stream->Start(method);
  return stream;
}

}  // namespace

absl::StatusOr<CoordinatorContact> DialCoordinator(const Address& address,
                                                   const Credentials& credentials,
                                                   absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  CoordinatorContact contact{.address = address, .network = {credentials}};
  absl::Status status = Introduce(contact, std::min(timeout, absl::Seconds(1)));
  for (bool first = true; absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
       first = false) {
    if (StopSignal() != 0) return StoppedBySignal();
    if (first) LogInfo(absl::StrCat("waiting for a server at ", address.ToString()));
    if (absl::Now() >= deadline) {
      return absl::DeadlineExceededError(absl::StrCat(
          "no server answered at ", address.ToString(), " within ", absl::FormatDuration(timeout),
          "; check that it is running and that its --listen address can be reached from here"));
    }
    // A server that is shutting down answers at once.
    if (absl::IsUnavailable(status)) absl::SleepFor(absl::Milliseconds(200));
    status = Introduce(contact, deadline - absl::Now());
  }
  GRADSUM_RETURN_IF_ERROR(status);
  contact.network.peer_timeout = std::clamp(absl::Milliseconds(contact.job.peer_timeout_ms()),
                                            absl::Seconds(1), kLongestPeerTimeout);
  return contact;
}

absl::StatusOr<v1::JobStatus> AskForStatus(const CoordinatorContact& contact) {
  grpc::ClientContext call;
  contact.network.credentials.Sign(call);
  call.set_deadline(absl::ToChronoTime(absl::Now() + contact.network.peer_timeout));
  const auto stub = v1::StatusService::NewStub(MakeChannel(contact.address, contact.network));
  v1::GetStatusResponse response;
  GRADSUM_RETURN_IF_ERROR(WithContext(FromRpc(stub->GetStatus(&call, {}, &response)),
                                      "no status from ", contact.address.ToString()));
  return response.job();
}

std::unique_ptr<WorkStream> OpenWorkStream(const CoordinatorContact& contact) {
  return Open<v1::WorkResponse, v1::WorkRequest>(contact, "/gradsum.v1.CoordinatorService/Work");
}

std::unique_ptr<ServeStream> OpenServeStream(const CoordinatorContact& contact) {
  return Open<v1::ServeResponse, v1::ServeRequest>(contact, "/gradsum.v1.CoordinatorService/Serve");
}

}  // namespace gradsum
