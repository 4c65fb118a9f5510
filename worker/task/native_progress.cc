#include "worker/task/native_progress.h"

#include <atomic>
#include <limits>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/synchronization/mutex.h>
#include <nlohmann/json.hpp>

#include "common/base/input_error.h"

namespace gradsum {
namespace {

struct ProcessProgress {
  absl::Mutex mutex;
  TrainingProgress progress ABSL_GUARDED_BY(mutex);
  std::atomic<bool> probing = false;
};

// Never destroyed, since loader threads may outlive main.
ProcessProgress& Shared() {
  static auto* const shared = new ProcessProgress;
  return *shared;
}

TrainingProgress LastSet() {
  const absl::MutexLock lock(&Shared().mutex);
  return Shared().progress;
}

thread_local const TrainingProgress* scoped_progress = nullptr;
// Null outside a hook.
thread_local bool* stop_request = nullptr;

}  // namespace

TaskProgress progress() {
  const TrainingProgress now = scoped_progress != nullptr ? *scoped_progress : LastSet();
  return {.steps_done = now.steps_done,
          .epochs_done = now.epochs_done,
          .steps_per_epoch = now.steps_per_epoch,
          .total_steps = now.total_steps,
          .record = ParseRecordValues(now.record),
          .is_leader = now.is_leader && !Shared().probing};
}

void stop() {
  if (stop_request == nullptr) {
    throw InputError(
        "gradsum::stop() was called outside a hook; call it in before_update, after_update or "
        "after_evaluation, which run alike on every device");
  }
  *stop_request = true;
}

void SetNativeProgress(const TrainingProgress& progress) {
  const absl::MutexLock lock(&Shared().mutex);
  Shared().progress = progress;
}

void SetNativeProbing(bool probing) { Shared().probing = probing; }

TrainingProgress NativeProgressAtStart() {
  const TrainingProgress now = LastSet();
  return {.steps_per_epoch = now.steps_per_epoch, .total_steps = now.total_steps};
}

ProgressScope::ProgressScope(const TrainingProgress& progress)
    : outer_(std::exchange(scoped_progress, &progress)) {}

ProgressScope::~ProgressScope() { scoped_progress = outer_; }

bool RunHook(absl::FunctionRef<void()> hook) {
  bool stops = false;
  stop_request = &stops;
  const absl::Cleanup leave = [] { stop_request = nullptr; };
  hook();
  return stops;
}

RecordValues ParseRecordValues(const std::string& line) {
  RecordValues values;
  if (line.empty()) return values;
  const nlohmann::json record = nlohmann::json::parse(line);
  for (const auto& [key, value] : record.items()) {
    if (value.is_null()) values[key] = std::numeric_limits<double>::quiet_NaN();
    if (value.is_boolean()) values[key] = value.get<bool>() ? 1 : 0;
    if (value.is_number()) values[key] = value.get<double>();
  }
  return values;
}

}  // namespace gradsum
