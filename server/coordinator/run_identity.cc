#include "server/coordinator/run_identity.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/protocol/agreement.h"

namespace gradsum {

absl::Status RunIdentity::Check(const v1::Description& worker, const v1::Checkpoint* saved) const {
  if (earlier) GRADSUM_RETURN_IF_ERROR(CheckIdentity(*earlier, worker));
  if (saved != nullptr) {
    if (const absl::Status status = CheckModel(saved->model().schema(), worker.schema());
        !status.ok()) {
      return BadInput("the task differs from the one in the checkpoint: ", status.message(),
                      ". To start afresh, choose another --out");
    }
    std::string problems;
    std::string flags;
    for (const auto& [key, text] : IdentityDifferences(saved->model(), worker)) {
      if (earlier || allowed_changes.contains(key)) continue;
      absl::StrAppend(&problems, "\n", text);
      absl::StrAppend(&flags, " --allow-change ", key);
    }
    if (problems.empty()) return absl::OkStatus();
    return BadInput("the task differs from the one in the checkpoint:", problems,
                    "\nUndo that, or start afresh with another --out, or go on with", flags);
  }
  if (earlier || !own_source) return absl::OkStatus();
  for (const v1::Source& source : worker.sources()) {
    if (own_source(source.path()).value_or(source.checksum()) == source.checksum()) continue;
    return BadInput("its copy of ", source.path(), " differs from the one beside the job file");
  }
  return absl::OkStatus();
}

std::vector<MemberId> RunIdentity::LargestGroup(
    const std::map<MemberId, WorkerInfo>& workers) const {
  std::vector<std::vector<MemberId>> groups;
  for (const auto& [id, worker] : workers) {
    if (worker.state != WorkerInfo::State::kLoaded) continue;
    const v1::Description& own = worker.description;
    auto group = std::ranges::find_if(groups, [&](const std::vector<MemberId>& members) {
      return CheckAgreement(workers.at(members[0]).description, own).ok();
    });
    (group == groups.end() ? groups.emplace_back() : *group).push_back(id);
  }
  const auto is_at_home = [&](MemberId id) { return IsAtHome(workers.at(id)); };
  const auto largest = std::ranges::max_element(groups, {}, [&](const auto& members) {
    return std::pair(members.size(), std::ranges::any_of(members, is_at_home));
  });
  return largest == groups.end() ? std::vector<MemberId>() : *largest;
}

}  // namespace gradsum
