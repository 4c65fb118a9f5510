#include "worker/host/device_pool.h"

#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include <absl/time/clock.h>

#include "common/base/status.h"

namespace gradsum {
namespace {

// How long a child gets to exit once its stream has ended, before it is killed.
constexpr absl::Duration kExitTime = absl::Seconds(2);

}  // namespace

bool DevicePool::FirstDevice::Read(v1::DeviceOrder& order) {
  std::optional<v1::DeviceOrder> next = orders.Pop();
  if (!next) return false;
  order = *std::move(next);
  return true;
}

absl::StatusOr<std::unique_ptr<DevicePool>> DevicePool::Start(const Devices& devices,
                                                              std::vector<std::string> command) {
  GRADSUM_ASSIGN_OR_RETURN(UniqueFd file, NewMemoryFile());
  GRADSUM_ASSIGN_OR_RETURN(DeviceBarrier barrier,
                           DeviceBarrier::Map(std::move(file), static_cast<int>(devices.size())));
  std::unique_ptr<DevicePool> pool(new DevicePool(devices, std::move(barrier)));
  command.emplace_back(kDeviceFlag);
  for (int rank = 1; rank < pool->size(); ++rank) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
      return absl::InternalError(absl::StrCat("can't make a socket pair: ", strerror(errno)));
    }
    const UniqueFd theirs(ends[1]);
    auto child = std::make_unique<Child>();
    child->stream = std::make_unique<StreamToDevice>(UniqueFd(ends[0]));
    GRADSUM_ASSIGN_OR_RETURN(child->process, ChildProcess::Start(command, theirs.get()));
    child->reader = std::jthread(&DevicePool::Listen, pool.get(), rank, std::ref(*child));
    pool->children_.push_back(std::move(child));
  }
  return pool;
}

void DevicePool::Listen(int rank, Child& child) {
  for (v1::DeviceEvent event; child.stream->Read(event);) inbox_.Push(FromDevice{rank, event});
  const std::optional<absl::Status> ending = child.process->WaitUntil(absl::Now() + kExitTime);
  const absl::string_view how = ending && !ending->ok() ? ending->message() : "its process left";
  inbox_.Push(DeviceFault{absl::AbortedError(absl::StrCat("lost ", Name(rank), ": ", how))});
}

void DevicePool::Watch(absl::Duration interval, absl::Duration limit) {
  for (int rank = 1; rank < size(); ++rank) {
    Child& child = *children_[rank - 1];
    // A process that it had forked would keep the stream open.
    if (child.process->HasJustEnded()) child.stream->Close();
    child.frozen_for = child.process->IsFrozen() ? child.frozen_for + interval : absl::Duration();
    if (child.frozen_for < limit) continue;
    inbox_.Push(DeviceFault{absl::UnavailableError("the process of " + Name(rank) + " is frozen")});
    child.process->Kill();
  }
}

void DevicePool::Send(int rank, const v1::DeviceOrder& order) {
  if (rank == 0) {
    first_.orders.Push(order);
  } else {
    children_[rank - 1]->stream->Write(order);
  }
}

void DevicePool::Dismiss() {
  barrier_.Drop();
  first_.Close();
  for (const auto& child : children_) child->stream->Close();
}

}  // namespace gradsum
