#include "common/rpc/control_stream.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <absl/time/clock.h>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/stop_signal.h"
#include "common/rpc/await_server.h"
#include "common/rpc/client_stream.h"
#include "gradsum/v1/coordinator.grpc.pb.h"
#include "gradsum/v1/status.grpc.pb.h"

namespace gradsum {
namespace {

// A server on loopback that was given no token uses its user's token, unless it has --insecure.
std::vector<Credentials> CandidatesFor(const Address& address, const Credentials& given) {
  if (!given.is_plain() || !address.IsLoopback()) return {given};
  const absl::StatusOr<Credentials> own = Credentials::OfThisUser();
  return own.ok() ? std::vector{*own, given} : std::vector{given};
}

// kUnavailable or kDeadlineExceeded if it is worth trying again.
absl::Status Introduce(CoordinatorContact& contact, absl::Span<const Credentials> candidates,
                       absl::Duration timeout) {
  Credentials& credentials = contact.network.credentials;
  GRADSUM_ASSIGN_OR_RETURN(credentials, AwaitServer(contact.address, candidates, timeout,
                                                    [] { return StopSignal() != 0; }));
  const auto channel = MakeChannel(contact.address, contact.network);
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
std::unique_ptr<MessageStream<In, Out>> Open(const CoordinatorContact& contact, auto method) {
  auto stream = std::make_unique<ClientStream<In, Out>>(
      MakeChannel(contact.address, contact.network), contact.network.credentials);
  stream->Start(method);
  return stream;
}

}  // namespace

absl::StatusOr<CoordinatorContact> DialCoordinator(const Address& address,
                                                   const Credentials& credentials,
                                                   absl::Duration timeout, uint64_t run_id) {
  const absl::Time deadline = absl::Now() + timeout;
  const std::vector<Credentials> candidates = CandidatesFor(address, credentials);
  CoordinatorContact contact{.address = address};
  bool met_another = false;
  for (bool first = true;; first = false) {
    absl::Status status = Introduce(
        contact, candidates, first ? std::min(timeout, absl::Seconds(2)) : deadline - absl::Now());
    if (status.ok() && (run_id == 0 || contact.job.run_id() == run_id)) break;
    const bool answered = !absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status);
    if (answered && run_id == 0) return status;
    if (StopSignal() != 0) return StoppedBySignal();
    if (answered && !std::exchange(met_another, true)) {
      LogWarning(absl::StrCat("the server at ", address.ToString(), " has another run, or another ",
                              "token. This process waits for its own run; start it again to join ",
                              "that one"));
    } else if (first) {
      LogInfo(absl::StrCat("waiting for a server at ", address.ToString()));
    }
    if (absl::Now() >= deadline) {
      return absl::DeadlineExceededError(absl::StrCat(
          "no server answered at ", address.ToString(), " within ", absl::FormatDuration(timeout),
          "; check that it is running and that its --listen address can be reached from here"));
    }
    // A server that is shutting down answers at once.
    if (!absl::IsDeadlineExceeded(status)) absl::SleepFor(absl::Milliseconds(200));
  }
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
  return Open<v1::WorkResponse, v1::WorkRequest>(contact, &v1::CoordinatorService::Stub::Work);
}

std::unique_ptr<ServeStream> OpenServeStream(const CoordinatorContact& contact) {
  return Open<v1::ServeResponse, v1::ServeRequest>(contact, &v1::CoordinatorService::Stub::Serve);
}

}  // namespace gradsum
