#pragma once

#include <string>

#include <absl/functional/function_ref.h>

#include "worker/task/progress.h"
#include "worker/task/update_config.h"

// What is behind gradsum::progress() and gradsum::stop(). A process has only one C++ task.
namespace gradsum {

void SetNativeProgress(const TrainingProgress& progress);
void SetNativeProbing(bool probing);
// The progress that was last set, as it was before the first step.
TrainingProgress NativeProgressAtStart();

// While it lives, progress() on this thread gives `progress`, which must outlive it.
class ProgressScope {
 public:
  explicit ProgressScope(const TrainingProgress& progress);
  ProgressScope(const ProgressScope&) = delete;
  ProgressScope& operator=(const ProgressScope&) = delete;
  ~ProgressScope();

 private:
  const TrainingProgress* outer_;
};

// Runs `hook`, and returns whether it called stop().
bool RunHook(absl::FunctionRef<void()> hook);

// `line` is a line of metrics.jsonl, or empty.
RecordValues ParseRecordValues(const std::string& line);

}  // namespace gradsum
