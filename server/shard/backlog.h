#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include "common/base/fragments.h"
#include "common/codec/format.h"
#include "gradsum/v1/coordinator.pb.h"
#include "gradsum/v1/shard.pb.h"
#include "server/shard/row_sum.h"

namespace gradsum {

// The gradients of deferred attempts, until the coordinator has each applied. Each has one share.
// Thread-safe.
class Backlog {
 public:
  struct Gradient {
    // Chunk after chunk, each in the room of a whole one.
    std::vector<float> values;
    // By place in the shard.
    std::vector<std::string> used;
    RowSum rows;
    double lr_factor = 0;
  };
  // The gradient's squared norm, once it is whole.
  using Norm = absl::StatusOr<std::optional<double>>;

  // `layout` must outlive it.
  Backlog(const Layout& layout, int shard, Format wire);

  // Both take checked pushes, and ignore repeated ones and those that Keep has ruled out.
  Norm Add(const v1::PushHeader& header, const Fragments& values);
  Norm Add(const v1::PushHeader& header, const v1::RowGradients& rows);

  // Null unless it is whole.
  std::shared_ptr<Gradient> Find(uint64_t attempt);

  void Keep(const v1::Keep& keep);

 private:
  struct Entry : Gradient {
    // 0 for one that can be used again, once no push is still writing to it.
    uint64_t attempt = 0;
    // The chunks, and then the rows.
    std::vector<bool> pushed;
    std::vector<double> squared_norms;
    size_t awaited = 0;
  };

  bool IsLive(uint64_t attempt) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Null if the push is to be ignored.
  absl::StatusOr<std::shared_ptr<Entry>> Admit(const v1::PushHeader& header, size_t place);
  std::optional<double> NoteAdded(Entry& entry, size_t place, double squared_norm);

  const Layout& layout_;
  const Format wire_;
  const size_t chunks_;
  const size_t places_;

  absl::Mutex mutex_;
  std::vector<std::shared_ptr<Entry>> entries_ ABSL_GUARDED_BY(mutex_);
  v1::Keep keep_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradsum
