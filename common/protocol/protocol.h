#pragma once

#include <string>
#include <utility>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include "common/protocol/limits.h"
#include "gradsum/v1/step.pb.h"

namespace gradsum {

// Raised whenever processes of two builds could misunderstand each other.
inline constexpr int kProtocolVersion = 10;

inline v1::Outcome ToOutcome(const absl::Status& status) {
  v1::Outcome outcome;
  outcome.set_code(static_cast<int>(status.code()));
  outcome.set_message(std::string(status.message()));
  return outcome;
}

inline absl::Status ToStatus(const v1::Outcome& outcome) {
  return {static_cast<absl::StatusCode>(outcome.code()), outcome.message()};
}

// A member's failure. No code from a member can make the job count as finished or stopped.
inline absl::Status ToFailure(const v1::Outcome& outcome) {
  const absl::Status status = ToStatus(outcome);
  const std::string message = outcome.message().substr(0, kMaxTextBytes);
  return status.ok() || absl::IsCancelled(status) ? absl::UnknownError(message)
                                                  : absl::Status(status.code(), message);
}

// How a member's part in an incarnation of the job ends.
struct Termination {
  absl::Status status;
  // The job goes on, or may, and the member should join it afresh. `status` says why.
  bool rejoin = false;
  // Training was done before the connection was lost.
  bool finishing = false;
  // Nothing has failed, but workers must load the task again, as when more parameters are to be
  // trained.
  bool restart = false;
};

// A message of this size doesn't hold up a control stream.
inline constexpr size_t kPieceBytes = 1 << 20;

// Cuts an untrained tensor into pieces of that size.
inline void ForEachPiece(int tensor, const std::string& bytes,
                         absl::FunctionRef<void(v1::StatePiece)> take) {
  for (size_t offset = 0; offset < bytes.size(); offset += kPieceBytes) {
    v1::StatePiece piece;
    piece.set_tensor(tensor);
    piece.set_offset(static_cast<int64_t>(offset));
    piece.set_data(bytes.substr(offset, kPieceBytes));
    take(std::move(piece));
  }
}

}  // namespace gradsum
