#include "worker/devices/gpu_runtime.h"

#include <dlfcn.h>

#include <absl/strings/str_cat.h>

namespace gradsum {

absl::StatusOr<const GpuRuntime*> LoadGpuRuntime() {
  if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) {
    return absl::NotFoundError("this host has no NVIDIA driver");
  }
  void* library = dlopen(kGpuLibrary, RTLD_NOW);
  const void* runtime = library != nullptr ? dlsym(library, kGpuRuntimeSymbol) : nullptr;
  if (runtime == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("this build has no GPU support (", dlerror(),
                     "); install the CUDA toolkit that torch was built for (13 for torch 2.11) and "
                     "build gradsum again"));
  }
  return static_cast<const GpuRuntime*>(runtime);
}

}  // namespace gradsum
