#include "worker/devices/device_choice.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "common/base/log.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace gradsum {
namespace {

absl::StatusOr<Devices> ParseGpus(const std::string& text) {
  Devices gpus;
  for (const absl::string_view word :
       absl::StrSplit(text, absl::ByAnyChar(", "), absl::SkipEmpty())) {
    int gpu = 0;
    if (!absl::SimpleAtoi(word, &gpu) || gpu < 0) {
      return BadInput("\"", word, "\" is no GPU number; write 0,1 or all");
    }
    if (std::ranges::count(gpus, gpu) > 0) {
      return BadInput("gpu ", gpu, " is named twice; a worker can use a GPU only once");
    }
    gpus.push_back(gpu);
  }
  if (gpus.empty()) return BadInput("no GPU is named; write 0,1 or all");
  return gpus;
}

Devices FirstGpus(int count) {
  Devices gpus(count);
  std::iota(gpus.begin(), gpus.end(), 0);
  return gpus;
}

std::string VisibilitySetting() {
  const char* setting = std::getenv("CUDA_VISIBLE_DEVICES");
  return setting != nullptr ? absl::StrCat("CUDA_VISIBLE_DEVICES is \"", setting, "\"")
                            : "CUDA_VISIBLE_DEVICES is not set";
}

// A host that isn't ready is not the user's mistake, so the worker's launcher should try again.
absl::Status NoUsableGpu(const absl::Status& cause) {
  return {absl::IsUnavailable(cause) ? cause.code() : absl::StatusCode::kInvalidArgument,
          absl::StrCat("no GPU can be used: ", cause.message(), ". To use the CPU, pass --cpus 1")};
}

absl::StatusOr<Devices> ChooseGpus(const std::string& text, absl::StatusOr<int> (*visible_gpus)()) {
  Devices gpus;
  if (text != "all") {
    GRADSUM_ASSIGN_OR_RETURN(gpus, ParseGpus(text));
  }
  const absl::StatusOr<int> visible = visible_gpus();
  if (!visible.ok()) return NoUsableGpu(visible.status());
  if (text == "all") return FirstGpus(*visible);
  if (const int last = std::ranges::max(gpus); last >= *visible) {
    return BadInput("there is no gpu ", last, ": this process sees ", Counted(*visible, "GPU"),
                    ", and ", VisibilitySetting(),
                    ". --gpus counts the visible GPUs from 0, whatever their numbers there");
  }
  return gpus;
}

}  // namespace

absl::StatusOr<Devices> ChooseDevices(const std::optional<std::string>& gpus,
                                      std::optional<int> cpus,
                                      absl::StatusOr<int> (*visible_gpus)()) {
  if (cpus) return Devices(*cpus, kCpu);
  if (gpus) {
    absl::StatusOr<Devices> chosen = ChooseGpus(*gpus, visible_gpus);
    GRADSUM_RETURN_IF_ERROR(WithContext(chosen.status(), "--gpus ", *gpus));
    return chosen;
  }
  const absl::StatusOr<int> visible = visible_gpus();
  if (absl::IsNotFound(visible.status())) {
    LogInfo(absl::StrCat("using the CPU: ", visible.status().message()));
    return Devices{kCpu};
  }
  if (!visible.ok()) return NoUsableGpu(visible.status());
  LogInfo(absl::StrCat("using the ", Counted(*visible, "visible GPU")));
  return FirstGpus(*visible);
}

std::string DeviceName(int gpu, int rank) {
  return gpu == kCpu ? absl::StrCat("cpu ", rank) : absl::StrCat("gpu ", gpu);
}

}  // namespace gradsum
