#pragma once

#include <type_traits>
#include <utility>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>

namespace gradsum {

// The one boundary at which the exceptions of LibTorch and of tasks become a Status, without
// their stack traces. An InputError becomes kInvalidArgument.
absl::Status Guard(absl::FunctionRef<void()> body);

// The same, for a body that returns a Status or a StatusOr.
template <typename Body, typename Result = std::invoke_result_t<Body>>
  requires(!std::is_void_v<Result> && std::is_constructible_v<Result, absl::Status>)
Result Guard(const Body& body) {
  Result result = absl::UnknownError("");
  absl::Status thrown = Guard([&] { result = body(); });
  if (!thrown.ok()) return thrown;
  return result;
}

// Carries an error out to the enclosing Guard, which returns it unchanged.
void ThrowIfError(const absl::Status& status);

template <typename T>
T ValueOrThrow(absl::StatusOr<T> result) {
  ThrowIfError(result.status());
  return *std::move(result);
}

}  // namespace gradsum
