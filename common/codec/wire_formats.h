#pragma once

#include "common/codec/format.h"
#include "gradsum/v1/job.pb.h"
#include "gradsum/v1/shard.pb.h"

// Which format each kind of traffic has in a job whose gradients travel as `wire`.

namespace gradsum {

inline Format FormatOf(v1::Wire wire) {
  if (wire == v1::WIRE_BF16) return Format::kBfloat16;
  return wire == v1::WIRE_INT8 ? Format::kInt8 : Format::kFloat32;
}

inline Format PushedFormat(Format wire, const v1::PushHeader& header) {
  return header.base() == 0 ? Format::kFloat32 : wire;
}

// A pull in kInt8 carries the change from the version's base. Any other carries the weights.
inline Format PulledFormat(Format wire, v1::PullRequest::Form form) {
  const bool encoded = form == v1::PullRequest::FORM_UPDATE ||
                       (form != v1::PullRequest::FORM_MASTER && wire == Format::kBfloat16);
  return encoded ? wire : Format::kFloat32;
}

}  // namespace gradsum
