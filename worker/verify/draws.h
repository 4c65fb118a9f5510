#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "worker/task/workload.h"

namespace gradsum {

// Makes a random step comparable. It records what LibTorch's random operators give a whole batch,
// and then gives each part of the batch its own rows of the recorded draws.
class Draws {
 public:
  // Around the collating and the step of one call, on `samples` samples.
  class Scope {
   public:
    Scope(Draws& draws, int64_t samples);
    ~Scope();

   private:
    c10::impl::IncludeDispatchKeyGuard intercepting_;
  };

  explicit Draws(Workload& workload) : workload_(workload) {}

  // Before each run over the batch. The first run is one call, and is recorded.
  void Rewind();
  bool any() const { return !sites_.empty(); }
  // Whether each sample has surely had the recorded draws since the last Rewind.
  bool Aligned() const;

  // For the kernel. `bounds` are the call's arguments that its numbers depend on.
  void OnDraw(const std::string& name, const std::vector<double>& bounds, const at::Tensor& result);

 private:
  struct Draw {
    at::Tensor values;
    std::vector<double> bounds;
    // The rows that parts have taken, and that they have to take.
    int64_t taken = 0;
    int64_t rows = 0;
    bool used = false;
  };
  // A place that draws for each sample in a loop goes through its draws once, and any other place
  // once for each part.
  struct Site {
    std::vector<Draw> draws;
    size_t next = 0;
  };

  // Undefined if the draw has no such part.
  at::Tensor PartOf(Draw& draw, at::IntArrayRef shape);

  Workload& workload_;
  std::map<std::string, Site> sites_;
  int runs_ = 0;
  int64_t whole_samples_ = 0;
  int64_t samples_ = 0;
  bool in_doubt_ = false;
};

}  // namespace gradsum
