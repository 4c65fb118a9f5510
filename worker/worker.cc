#include "worker/worker.h"

#include <fcntl.h>

#include <cstdlib>
#include <thread>
#include <utility>

#include <absl/functional/bind_front.h>
#include <absl/synchronization/notification.h>

#include "common/base/log.h"
#include "common/base/stop_signal.h"
#include "common/protocol/socket_stream.h"
#include "worker/trainer/device_loop.h"

namespace gradsum {
namespace {

// A device may be deep in a forward pass or a collective that nothing can interrupt, and the agent
// may be waiting for that device or for a shard.
constexpr absl::Duration kTimeToStop = absl::Seconds(5);
// Devices that may hold the only copy of the run's state get to finish a long step.
constexpr absl::Duration kTimeToRest = absl::Minutes(10);

// Concludes the worker and exits, unless it is destroyed in time.
class StopDeadline {
 public:
  StopDeadline(const WorkerSequel& sequel, const WorkerEnding& ending)
      : thread_([this, &sequel, ending] {
          const absl::Time end = absl::Now() + kTimeToRest;
          do {
            if (met_.WaitForNotificationWithTimeout(kTimeToStop)) return;
          } while (ending.holds_state && StopSignal() == 0 && absl::Now() < end);
          std::_Exit(ReportExit(sequel.conclude(ending)));
        }) {}
  ~StopDeadline() { met_.Notify(); }

 private:
  absl::Notification met_;
  std::jthread thread_;
};

}  // namespace

absl::Status RunWorker(const WorkerOptions& options, Attachment attachment,
                       std::unique_ptr<DevicePool> pool, const TaskRegistry& tasks,
                       const WorkerSequel& sequel) {
  WorkerEnding ending;
  std::optional<StopDeadline> deadline;
  const auto start_deadline = [&](const WorkerEnding& seen) { deadline.emplace(sequel, seen); };
  auto host = std::make_unique<AgentHost>(options, *pool);
  std::jthread agent_thread([&] {
    for (std::optional<Attachment> next = std::move(attachment); next;) {
      ending = host->Serve(*std::exchange(next, std::nullopt), start_deadline);
      if (!sequel.reattach || StopSignal() != 0 || !host->Detach()) break;
      deadline.reset();
      next = sequel.reattach(ending);
    }
    if (std::exchange(ending.holds_state, false) || !deadline) start_deadline(ending);
    host->Stop();
  });
  RunDevice(pool->first_device(), tasks,
            {absl::bind_front(&AgentHost::SetStaging, host.get()),
             absl::bind_front(&AgentHost::Exchange, host.get()), pool->barrier()});
  agent_thread.join();
  host.reset();
  pool.reset();
  deadline.reset();
  return sequel.conclude(ending);
}

void RunDeviceProcess(const TaskRegistry& tasks) {
  // A program that the task starts must not keep the stream open after this one has died.
  fcntl(ChildProcess::kInheritedFd, F_SETFD, FD_CLOEXEC);
  SocketStream<v1::DeviceOrder, v1::DeviceEvent> agent{UniqueFd(ChildProcess::kInheritedFd)};
  RunDevice(agent, tasks);
}

}  // namespace gradsum
