#include "server/coordinator/roster.h"

#include <algorithm>
#include <set>
#include <tuple>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

namespace gradsum {

std::vector<MemberId> Roster::ReadyWorkers() const {
  std::vector<std::tuple<size_t, absl::string_view, MemberId>> ready;
  for (const auto& [id, worker] : workers) {
    if (worker.state != WorkerSeat::State::kReady || worker.leaving) continue;
    ready.emplace_back(worker.devices.size(), worker.host, id);
  }
  std::ranges::sort(ready);
  std::vector<MemberId> ids;
  ids.reserve(ready.size());
  for (const auto& [devices, host, id] : ready) ids.push_back(id);
  return ids;
}

std::vector<DeviceSeat*> Roster::DevicesOf(const std::vector<MemberId>& members) {
  std::vector<DeviceSeat*> devices;
  for (const MemberId id : members) {
    for (DeviceSeat& device : workers.at(id).devices) devices.push_back(&device);
  }
  return devices;
}

int Roster::HostsOf(const std::vector<MemberId>& members) const {
  std::set<std::string> hosts;
  for (const MemberId id : members) hosts.insert(workers.at(id).host);
  return static_cast<int>(hosts.size());
}

bool Roster::ShardsReady() const {
  return !shards.empty() &&
         std::ranges::all_of(shards, [](const auto& shard) { return shard.second.ready; });
}

std::vector<MemberId> Roster::FirstShards(int count) const {
  std::vector<MemberId> ids;
  for (const auto& [id, shard] : shards) {
    if (std::ssize(ids) < count) ids.push_back(id);
  }
  return ids;
}

std::string Roster::NamesOf(const std::vector<MemberId>& members) const {
  constexpr size_t kMostNamed = 8;
  std::vector<std::string> names;
  for (const MemberId id : members) {
    if (names.size() == kMostNamed) {
      names.push_back(absl::StrCat("and ", members.size() - kMostNamed, " more"));
      break;
    }
    names.push_back(workers.contains(id) ? workers.at(id).name : shards.at(id).name);
  }
  return absl::StrJoin(names, ", ");
}

}  // namespace gradsum
