#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "gradsum/v1/step.pb.h"

namespace gradsum {

// Deals `units` to devices so that the slowest finishes soonest. Each gets at least one, as far as
// they go from the front, and at most its cap. Equal speeds give torch.tensor_split's sizes.
//
// Speeds and caps are positive, and the caps add up to at least `units`.
std::vector<int64_t> Apportion(int64_t units, const std::vector<double>& speeds,
                               const std::vector<int64_t>& caps);

// What the coordinator has learned about one device.
struct DeviceStats {
  std::string name;

  // The user's limit on a pass, and the smallest passes that ran out of memory. 0 is none.
  int64_t max_samples = 0;
  int64_t too_many = 0;
  int64_t too_many_to_evaluate = 0;

  // The samples a second by which this step and the next are shared, or 0 if unknown. A change is
  // announced a step ahead, so that what was prefetched stays right.
  double speed = 0;
  double next_speed = 0;
  // The latest steps' speeds.
  std::deque<double> measured;

  // Only for showing: its share of the last step, its memory, and sums that fade with each step.
  int64_t share = 0;
  v1::DeviceMemory memory;
  double recent_samples = 0;
  double recent_seconds = 0;

  // False if that many were already known to be too many.
  bool NoteOutOfMemory(int64_t samples, bool evaluating);
  void NoteTime(int64_t samples, double seconds);
};

// Shares samples among devices by their speed and memory.
class LoadBalancer {
 public:
  // With `one_pass`, a training share can't be cut into passes, so memory limits the share itself.
  LoadBalancer(std::vector<DeviceStats*> devices, bool one_pass)
      : devices_(std::move(devices)), one_pass_(one_pass) {}

  // The largest batch that the devices might hold.
  int64_t Capacity() const;

  // Each has an entry for each device. Batches must be within Capacity.
  std::vector<v1::DeviceShare> ForStep(const v1::Range& batch, const v1::Range& next) const;
  // No pass gets more than `known_to_fit` samples, unless it is a group.
  std::vector<v1::DeviceShare> ForEvaluation(const v1::Range& set, const v1::Range& next,
                                             int64_t known_to_fit) const;

  // Call it after each step. Adopts the measured speeds if they would clearly shorten a step.
  void Rebalance(const v1::Range& full_batch);

 private:
  std::vector<double> Speeds(double DeviceStats::* speed) const;
  std::vector<v1::Range> Cut(const v1::Range& range, std::vector<double> speeds,
                             bool one_pass) const;
  int64_t PassSize(const DeviceStats& device) const;

  std::vector<DeviceStats*> devices_;
  bool one_pass_;
};

}  // namespace gradsum
