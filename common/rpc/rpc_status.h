#pragma once

#include <string>

#include <absl/status/status.h>
#include <grpcpp/support/status.h>

namespace gradsum {

inline grpc::Status ToRpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

// gRPC has several codes for a connection that broke. They all become kUnavailable.
inline absl::Status FromRpc(const grpc::Status& status) {
  const grpc::StatusCode code = status.error_code();
  const bool broken = code == grpc::CANCELLED || code == grpc::UNKNOWN || code == grpc::INTERNAL ||
                      code == grpc::DEADLINE_EXCEEDED;
  return {broken ? absl::StatusCode::kUnavailable : static_cast<absl::StatusCode>(code),
          status.error_message()};
}

}  // namespace gradsum
