#include "worker/worker.h"

#include <fcntl.h>

#include <cstdlib>
#include <thread>
#include <utility>

#include <absl/synchronization/notification.h>

#include "common/base/log.h"
#include "worker/step/device_loop.h"

namespace gradsum {
namespace {

// A device may be deep in a forward pass or a collective that nothing can interrupt, and the hub
// may be waiting for that device or for a shard.
constexpr absl::Duration kTimeToStop = absl::Seconds(5);

}  // namespace

absl::Status RunWorker(const HubOptions& options, std::unique_ptr<WorkStream> coordinator,
                       std::unique_ptr<Team> team, const TaskRegistry& tasks,
                       const std::function<absl::Status(const WorkerEnding&)>& conclude) {
  WorkerEnding ending;
  absl::Notification stopped;
  std::jthread watchdog;
  std::jthread hub_thread([&] {
    const auto start_watchdog = [&](const Hub& hub, const Parting& parting) {
      watchdog =
          std::jthread([&, seen = WorkerEnding{parting, hub.has_trained(), hub.got_nowhere()}] {
            if (stopped.WaitForNotificationWithTimeout(kTimeToStop)) return;
            std::_Exit(ReportExit(conclude(seen)));
          });
    };
    Hub hub(options, std::move(coordinator), *team,
            [&](const Parting& parting) { start_watchdog(hub, parting); });
    ending = {hub.Run(), hub.has_trained(), hub.got_nowhere()};
  });
  RunDevice(team->first_device(), tasks,
            [&](std::shared_ptr<GroupPort> port) { team->inbox().Push(std::move(port)); });
  hub_thread.join();
  team.reset();
  stopped.Notify();
  watchdog.join();
  return conclude(ending);
}

void RunDeviceProcess(const TaskRegistry& tasks) {
  // A program that the task starts must not keep the stream open after this one has died.
  fcntl(ChildProcess::kInheritedFd, F_SETFD, FD_CLOEXEC);
  RunDevice(*MakeStreamToHub(UniqueFd(ChildProcess::kInheritedFd)), tasks);
}

}  // namespace gradsum
