#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "gradsum/v1/status.pb.h"
#include "server/coordinator/checkpointer.h"
#include "server/coordinator/consistency_policy.h"

namespace gradsum {

// Notices when the run makes no progress, says who holds it up, and dismisses stuck workers.
class Watchdog {
 public:
  Watchdog(const Scheduling& parts, const Checkpointer& checkpointer)
      : run_(parts.run),
        members_(parts.members),
        dispatcher_(parts.dispatcher),
        checkpointer_(checkpointer) {}

  void ReportStall();
  // Pings are answered while a task hangs, so only the time tells. Returns how the incarnation must
  // end if a shard is what is stuck.
  std::optional<Termination> DropStuckMembers();

  // A snapshot for `gradsum status`, without results or pace.
  v1::JobStatus Status() const;

 private:
  // Empty if the job only lacks members, which Membership reports.
  std::string WaitingFor() const;

  RunState& run_;
  Membership& members_;
  Dispatcher& dispatcher_;
  const Checkpointer& checkpointer_;
  // How long a stall must last to be reported, and the attempt for which that was worked out.
  absl::Duration stall_after_ = 2 * run_.options.patience;
  uint64_t attempt_ = 0;
};

}  // namespace gradsum
