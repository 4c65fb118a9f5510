#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "gradsum/v1/checkpoint.pb.h"
#include "server/coordinator/members.h"

namespace gradsum {

// Decides whose code, data and starting weights are the run's. That is fixed once, at its start.
struct RunIdentity {
  // Checks a worker before the model is known: against the earlier incarnation, or else the
  // checkpoint, or else the server's own files. `saved` is null if there is no checkpoint.
  absl::Status Check(const v1::Description& worker, const v1::Checkpoint* saved) const;

  // The most workers that have loaded and agree with each other. Of equal groups, that with a
  // worker at home wins, and then the earliest.
  std::vector<MemberId> LargestGroup(const std::map<MemberId, WorkerInfo>& workers) const;

  // Whether it reads the job file's own folder, and so has what the user means.
  bool IsAtHome(const WorkerInfo& worker) const {
    return worker.host == own_host && !worker.has_other_root;
  }

  // The keys of --allow-change.
  std::set<std::string> allowed_changes;
  // What an earlier incarnation in this process has trained with.
  std::optional<v1::Description> earlier;
  // The SourceChecksum of a file in the job's folder, if the server has had it since it started.
  std::function<std::optional<std::string>(const std::string& path)> own_source;
  std::string own_host;
};

}  // namespace gradsum
