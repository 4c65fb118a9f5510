#pragma once

#include "common/codec/format.h"
#include "gradsum/v1/job.pb.h"
#include "gradsum/v1/shard.pb.h"

// Which format each kind of traffic has in a job whose gradients travel as `wire`.

namespace gradsum {

inline Format FormatOf(v1::Wire wire) {
  return v1::Wire_IsValid(wire) ? static_cast<Format>(wire) : Format::kFloat32;
}

inline Format PushedFormat(Format wire, const v1::PushHeader& header) {
  return header.base() == 0 ? Format::kFloat32 : wire;
}

// In kInt8 it is the change from the version's base, and otherwise the weights themselves.
inline Format PulledFormat(Format wire, v1::PullRequest::Form form) {
  const bool encoded = form == v1::PullRequest::FORM_UPDATE ||
                       (form == v1::PullRequest::FORM_REPLICA && wire == Format::kBfloat16);
  return encoded ? wire : Format::kFloat32;
}

}  // namespace gradsum
