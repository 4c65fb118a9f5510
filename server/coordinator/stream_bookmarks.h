#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <utility>

#include "common/protocol/limits.h"
#include "gradsum/v1/job.pb.h"
#include "gradsum/v1/model.pb.h"

namespace gradsum {

// The latest committed bookmark of each shard of the training stream, for checkpoints and for
// workers that have yet to read that shard.
class StreamBookmarks {
 public:
  using List = google::protobuf::RepeatedPtrField<v1::Bookmark>;

  explicit StreamBookmarks(const v1::Job& job)
      : shards_(std::max<int64_t>(job.stream_shards(), 1)) {}

  // Leaves out those that no worker would make.
  void Add(const List& bookmarks) {
    const auto place = [](const v1::Bookmark& at) { return std::pair(at.epoch(), at.offset()); };
    for (const v1::Bookmark& bookmark : bookmarks) {
      if (bookmark.shard() < 0 || bookmark.shard() >= shards_ ||
          std::ssize(bookmark.data()) > kMaxBookmarkBytes / shards_) {
        continue;
      }
      v1::Bookmark& latest = by_shard_.try_emplace(bookmark.shard(), bookmark).first->second;
      if (place(bookmark) > place(latest)) latest = bookmark;
    }
  }

  void AddTo(List& list) const {
    for (const auto& [shard, bookmark] : by_shard_) *list.Add() = bookmark;
  }

 private:
  int64_t shards_;
  std::map<int64_t, v1::Bookmark> by_shard_;
};

}  // namespace gradsum
