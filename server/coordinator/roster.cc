#include "server/coordinator/roster.h"

#include <algorithm>
#include <set>

namespace gradsum {

std::vector<MemberId> Roster::ReadyWorkers() const {
  std::vector<MemberId> ready;
  for (const auto& [id, worker] : workers) {
    if (worker.state == WorkerSeat::State::kReady) ready.push_back(id);
  }
  return ready;
}

int Roster::DevicesOf(const std::vector<MemberId>& members) const {
  int devices = 0;
  for (const MemberId id : members) devices += workers.at(id).devices;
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

}  // namespace gradsum
