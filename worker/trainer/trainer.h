#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/protocol/timeline.h"
#include "worker/devices/device_group.h"
#include "worker/devices/device_stream.h"
#include "worker/model/task_runner.h"
#include "worker/model/terms.h"
#include "worker/trainer/description.h"
#include "worker/trainer/exchanger.h"
#include "worker/trainer/pass_loader.h"
#include "worker/trainer/reducer.h"
#include "worker/trainer/tables.h"
#include "worker/trainer/updater.h"
#include "worker/verify/split_check.h"
#include "worker/verify/study.h"

namespace gradsum {

// Does one device's part of each attempt, and talks to the agent on the way. Throws.
class Trainer {
 public:
  Trainer(const v1::DeviceLoad& load, std::unique_ptr<Workload> workload, const Backend& backend,
          StreamToAgent& agent);

  v1::Description Describe() { return description_ = DescribeTask(runner_, study_); }

  void Attach(const v1::DeviceSetup& setup, const Layout& layout,
              std::shared_ptr<DeviceGroup> group, const DeviceBarrier& barrier,
              ExchangeWithWorkers workers);

  // Takes the orders that follow Attach, and answers those that call for it.
  void Obey(const v1::DeviceOrder& order);
  // Call it after Obey has failed on `order`. It lets the worker's other devices come to rest, so
  // that the steps before the failure can be saved.
  void GiveUp(const v1::DeviceOrder& order);

 private:
  void Upload();
  // Sends a Report, or a Redo if the attempt can be tried again.
  void Work(const v1::DeviceWork& work);
  void BeginAttempt(const v1::DeviceWork& work);
  // Calls `send_report`, and loads the next samples as soon as that doesn't hold it up.
  void ReportAndLoadAhead(const std::function<void()>& send_report);
  void AskToRedo(const v1::Assignment& assignment, v1::Redo redo);
  void Answer(v1::DeviceEvent answer);
  PendingReport Evaluate(const v1::DeviceWork& work);
  Timeline::Scope Span(const char* name) { return {timeline_, "", name}; }
  void CheckShare(const v1::Assignment& assignment) const;
  void ReportProgress(std::string text);
  const v1::DeviceMemory& ReadMemory();
  v1::Rows FetchRows(v1::Rows wanted);
  void SendRowGradients(double loss_scale);
  Reducer::OnBucket BucketSender(double lr_factor);

  const int rank_;
  const int devices_;
  const c10::Device device_;
  const Backend& backend_;
  StreamToAgent& agent_;
  const std::unique_ptr<Workload> workload_;
  TaskRunner runner_;
  PassLoader loader_;
  TaskStudy study_;
  SplitCheck check_;
  std::shared_ptr<DeviceGroup> group_;
  std::unique_ptr<DeviceBarrier> barrier_;
  ExchangeWithWorkers workers_;
  std::unique_ptr<Reducer> reducer_;
  std::unique_ptr<Tables> tables_;
  v1::Description description_;
  std::unique_ptr<Updater> updater_;
  // Null outside an attempt.
  Exchanger* exchanger_ = nullptr;
  std::vector<std::string> predictions_;
  v1::DeviceMemory memory_;
  int64_t memory_read_at_ = 0;

  // The agent names its lane.
  Timeline timeline_;
  // How long loading has held up the attempt under way, and the last loading after a report.
  double data_seconds_ = 0;
  double data_ahead_seconds_ = 0;
  int64_t ahead_begin_ = 0;
  int64_t ahead_end_ = 0;
};

}  // namespace gradsum
