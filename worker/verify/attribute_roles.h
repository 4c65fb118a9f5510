#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "worker/verify/probe.h"

namespace gradsum {

// What an attribute that the step changes is to later calls.
struct AttributeRole {
  enum class Kind : uint8_t {
    // Later calls read the attribute, or it builds up. All parts of a batch must agree on it.
    kState,
    // No call was seen to need the earlier value. A change commits if the parts happen to agree.
    kScratch,
    // A cache or a by-product of the call, such as an attention map. Each device keeps its own.
    kLocal,
  };

  Kind kind = Kind::kState;
  bool depends_on_samples = false;
  // The next call's losses depend on the attribute, or on other state that changes with it.
  bool feeds_back = false;
};

// Finds the role of each attribute that the step changes on `samples`, by calling the step a few
// times in a row on `samples` and on the first of `others` that it runs on.
std::map<std::string, AttributeRole> FindAttributeRoles(Probe& probe, const SampleRequest& samples,
                                                        const Parts& others, uint64_t seed);

}  // namespace gradsum
