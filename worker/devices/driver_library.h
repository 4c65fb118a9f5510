#pragma once

#include <dlfcn.h>

#include <absl/status/status.h>
#include <absl/strings/str_cat.h>

#include "worker/devices/driver_api.h"

namespace gradsum::driver {

// One of the NVIDIA driver's libraries, which may be missing or old. It stays loaded for good.
class Library {
 public:
  explicit Library(const char* name) : name_(name), handle_(dlopen(name, RTLD_LAZY)) {}

  // kOutOfRange if NVML needs a larger buffer.
  template <typename... Parameters, typename... Arguments>
  absl::Status Call(const Function<Parameters...>& function, Arguments... arguments) const {
    if (handle_ == nullptr) return absl::NotFoundError(absl::StrCat(name_, " can't be loaded"));
    const auto pointer = reinterpret_cast<int (*)(Parameters...)>(dlsym(handle_, function.name));
    if (pointer == nullptr) {
      return absl::UnimplementedError(absl::StrCat(name_, " has no ", function.name));
    }
    const int code = pointer(arguments...);
    if (code == kSuccess) return absl::OkStatus();
    return {code == kNvmlInsufficientSize ? absl::StatusCode::kOutOfRange
                                          : absl::StatusCode::kUnavailable,
            absl::StrCat(function.name, " failed with error ", code)};
  }

 private:
  const char* name_;
  void* handle_;
};

}  // namespace gradsum::driver
