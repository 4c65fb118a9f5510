#pragma once

#include <functional>
#include <memory>

#include "worker/devices/device_group.h"
#include "worker/devices/device_stream.h"
#include "worker/model/task_runner.h"
#include "worker/trainer/reducer.h"

namespace gradsum {

// Moves one device's model on from step to step: by loading the weights that the shards have made,
// or by running the optimizer itself. Methods throw.
class Updater {
 public:
  // They must outlive the updater.
  struct Parts {
    TaskRunner& runner;
    Reducer& reducer;
    StreamToAgent& agent;
    const Backend& backend;
    int rank = 0;
    // Tells the agent of a bucket.
    std::function<Reducer::OnBucket(double lr_factor)> bucket_sender;
  };
  using ReportFinisher = std::function<void(v1::Report&)>;

  virtual ~Updater() = default;

  virtual bool holds_state() const = 0;

  // Gives the servers the starting values of what they hold, apart from tables.
  virtual void Upload() {}
  // Puts the state that `work` starts from into the model.
  virtual void BeginAttempt(const v1::DeviceWork& /*work*/) {}
  // Call it after a training attempt's last backward. The result may wait for a GPU.
  virtual ReportFinisher EndBackward(const v1::Assignment& /*assignment*/) {
    return [](v1::Report& /*report*/) {};
  }
  // Takes pieces of state, a commit, or an order about a snapshot or a round, and answers if
  // it calls for that.
  virtual void Obey(const v1::DeviceOrder& order) = 0;
};

std::unique_ptr<Updater> MakeShardUpdater(const Updater::Parts& parts);
std::unique_ptr<Updater> MakeLocalUpdater(const Updater::Parts& parts);
// `description` is this device's own.
std::unique_ptr<Updater> MakeDeviceUpdater(const Updater::Parts& parts,
                                           const v1::Description& description);

}  // namespace gradsum
