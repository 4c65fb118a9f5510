#include "common/base/process_setup.h"

#include <malloc.h>
#include <sched.h>

#include <csignal>
#include <cstdlib>

#include <absl/synchronization/mutex.h>

namespace gradsum {

void SetUpProcess() {
  // A closed pipe, as after `| head`, must not end a job.
  std::signal(SIGPIPE, SIG_IGN);
  // Nor must a checkpoint that goes past `ulimit -f`.
  std::signal(SIGXFSZ, SIG_IGN);

  // Distributions build Abseil with assertions, which puts a global lock behind every mutex.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);

  // Every step frees and allocates the same activations and network buffers. Left to itself,
  // malloc returns them to the kernel each time and faults them in again.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  // gRPC reads on whichever thread is free. With an arena per thread, each would in time keep its
  // own peak of buffers, and a shard's memory would grow with the number of workers.
  mallopt(M_ARENA_MAX, 1);

  // gRPC's errors reach the user as our own messages.
  setenv("GRPC_VERBOSITY", "NONE", /*replace=*/0);
}

void ReuseLargeBlocks() { mallopt(M_MMAP_MAX, 0); }

void ScheduleForThroughput() {
  const sched_param no_priority = {};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &no_priority);
}

}  // namespace gradsum
