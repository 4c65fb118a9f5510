#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include "server/coordinator/commands.h"

namespace gradsum {

// Collects the commands that the handling of one event leads to.
class Outbox {
 public:
  template <typename Kind>
  Kind& Add(Kind command) {
    return std::get<Kind>(commands_.emplace_back(std::move(command)));
  }
  // The result is for the caller to fill in, before it adds anything else.
  v1::ServeResponse& ToShard(MemberId id) { return Add(TellShard{id}).message; }

  void Say(std::string text) { Add(Notice{std::move(text)}); }
  void Warn(std::string text) { Add(Notice{std::move(text), /*warning=*/true}); }
  void WarnOnce(const std::string& text) {
    if (IsNew(text)) Warn(text);
  }
  void PassOnWarnings(const std::string& prefix,
                      const google::protobuf::RepeatedPtrField<std::string>& warnings) {
    for (int i = 0; i < std::min(warnings.size(), kMaxWarnings); ++i) {
      Warn(prefix + warnings[i].substr(0, kMaxTextBytes));
    }
  }

  // True the first time for each topic.
  bool IsNew(const std::string& topic) {
    return topics_.size() < kMostTopics && topics_.insert(topic).second;
  }

  Commands Take() { return std::exchange(commands_, {}); }

 private:
  // Bounds what a member that keeps inventing texts can make the coordinator remember.
  static constexpr size_t kMostTopics = 1000;

  Commands commands_;
  std::set<std::string> topics_;
};

}  // namespace gradsum
