#pragma once

#include <cstdint>

#include "gradsum/v1/state.pb.h"

namespace gradsum {

// Which of the states that workers may hold are the run's. Any other is from a line of steps that
// the run has left, as by a rollback. The run folder keeps it, which puts incarnations in order.
struct Lineage {
  bool Covers(const v1::StateId& id) const {
    return id.incarnation() != 0 &&
           (id.incarnation() == incarnation ||
            (id.incarnation() == adopted.incarnation() && id.number() == adopted.number()));
  }

  // The last incarnation that began to train, or 0 if its workers didn't hold the whole state.
  uint64_t incarnation = 0;
  // The workers' state that it went on from, if any.
  v1::StateId adopted;
};

}  // namespace gradsum
