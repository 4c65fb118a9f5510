#pragma once

#include <map>
#include <string>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

#include "gradsum/v1/model.pb.h"

// Each error here is kInvalidArgument, and names the first difference as the worker's.

namespace gradsum {

absl::Status CheckProtocol(int protocol);

// The checksum in a v1::Source. Line endings and a byte order mark make no difference.
std::string SourceChecksum(absl::string_view text);

// How a worker's code, data and starting weights differ from a run's, by the key that
// --allow-change takes for each.
std::map<std::string, std::string> IdentityDifferences(const v1::Description& run,
                                                       const v1::Description& worker);
absl::Status CheckIdentity(const v1::Description& run, const v1::Description& worker);

// The trained parameters may come in another order.
absl::Status CheckModel(const v1::Schema& job, const v1::Schema& worker);

// CheckIdentity and CheckModel together.
absl::Status CheckAgreement(const v1::Description& job, const v1::Description& worker);

// Whether two digests are of the same values, up to rounding.
bool DigestsMatch(const v1::FieldDigest& wanted, const v1::FieldDigest& found);

}  // namespace gradsum
