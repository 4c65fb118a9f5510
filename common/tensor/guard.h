#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

namespace gradsum {

// The one boundary at which the exceptions of LibTorch and of tasks become a Status, without
// their stack traces. An InputError becomes kInvalidArgument.
absl::Status Guard(absl::FunctionRef<void()> body);

// Carries an error out to the enclosing Guard, which returns it unchanged.
void ThrowIfError(const absl::Status& status);

}  // namespace gradsum
