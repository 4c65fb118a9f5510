#pragma once

#include <utility>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>

// Errors travel as absl::Status. kInvalidArgument is reserved for a user's mistake in the flags,
// job or data, which a retry won't mend, and kCancelled for a job that stops early and can resume.
// From a task, kAborted is a fault that may lie with the host or device, not the samples.

#define GRADSUM_RETURN_IF_ERROR(expression)                                 \
  do {                                                                      \
    if (absl::Status gradsum_status = (expression); !gradsum_status.ok()) { \
      return gradsum_status;                                                \
    }                                                                       \
  } while (false)

#define GRADSUM_PASTE_EXPANDED(a, b) a##b
#define GRADSUM_PASTE(a, b) GRADSUM_PASTE_EXPANDED(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define GRADSUM_ASSIGN_OR_RETURN_VIA(result, target, expression) \
  auto result = (expression);                                    \
  if (!result.ok()) return result.status();                      \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define GRADSUM_ASSIGN_OR_RETURN(target, expression) \
  GRADSUM_ASSIGN_OR_RETURN_VIA(GRADSUM_PASTE(gradsum_result_, __LINE__), target, expression)

namespace gradsum {

// A user's mistake, with the pieces joined as its message.
template <typename... Pieces>
absl::Status BadInput(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

// Puts "context: " before an error's message.
template <typename... Pieces>
absl::Status WithContext(const absl::Status& status, const Pieces&... context) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context..., ": ", status.message())};
}

}  // namespace gradsum
