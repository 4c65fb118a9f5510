#pragma once

#include <memory>
#include <optional>

#include "worker/devices/device_group.h"
#include "worker/devices/device_stream.h"
#include "worker/step/flat_model.h"
#include "worker/step/kept_tensors.h"
#include "worker/step/loader.h"
#include "worker/step/replica.h"
#include "worker/step/terms.h"
#include "worker/task/registry.h"

namespace gradsum {

// Does one device's part of each attempt, and talks to the hub on the way. Throws.
class Trainer {
 public:
  // Builds the job's task, with its data and model.
  Trainer(const v1::Job& job, const TaskRegistry& tasks, c10::Device device, StreamToHub& hub);

  // With the parameters in the order that a trial pass finishes them.
  v1::Description Describe();

  // Must come before the calls below.
  void Attach(const v1::Partition& partition, const Layout& layout, const GroupSpec& spec,
              std::shared_ptr<DeviceGroup> group);

  // The first device contributes its weights and sends its kept tensors. The others add zeros.
  void Upload(bool first);

  void Receive(const v1::KeptPiece& piece) { kept_.Receive(piece); }

  v1::Report Work(const v1::DeviceWork& work);

 private:
  v1::Report Train(const v1::DeviceWork& work);
  v1::Report Evaluate(const v1::Assignment& assignment);
  Output Forward(Split split, const v1::Range& range, Batch batch);
  void SendCounts(const v1::DeviceWork& work, const CountsByName& counts);
  // Nothing if the attempt was dropped.
  std::optional<v1::Counts> AwaitBatchCounts(const v1::DeviceWork& work);
  FlatModel::OnBucket BucketSender(double lr_factor);
  double LrFactor(const v1::Assignment& assignment) const;
  // Runs `body`, adding the samples to its errors.
  template <typename Body>
  void OnSamples(Split split, const v1::Range& range, Body body);

  const v1::Job job_;
  const c10::Device device_;
  StreamToHub& hub_;
  const std::unique_ptr<Task> task_;
  Loader loader_;
  Replica replica_;
  KeptTensors kept_;
  std::unique_ptr<FlatModel> flat_;
  v1::Counts own_counts_;
};

}  // namespace gradsum
