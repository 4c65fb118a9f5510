#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/step/timeline.h"
#include "gradsum/v1/job.pb.h"
#include "worker/devices/device_group.h"
#include "worker/devices/device_stream.h"
#include "worker/step/exchanger.h"
#include "worker/step/flat_model.h"
#include "worker/step/memory_gauge.h"
#include "worker/step/pass_loader.h"
#include "worker/step/tables.h"
#include "worker/step/task_runner.h"
#include "worker/step/terms.h"
#include "worker/verify/split_check.h"
#include "worker/verify/study.h"

namespace gradsum {

class WholeBatchNorm;

// Does one device's part of each attempt, and talks to the hub on the way. Throws.
class Trainer {
 public:
  Trainer(const v1::Job& job, std::unique_ptr<Workload> workload, const Backend& backend,
          StreamToHub& hub);

  // With the parameters in the order that a trial pass finishes them.
  v1::Description Describe();

  // Must come before the calls below.
  void Attach(const v1::Partition& partition, const Layout& layout, const GroupSpec& spec,
              std::shared_ptr<DeviceGroup> group);

  // The first device contributes its weights and sends its kept tensors. The others add zeros.
  void Upload(bool first);

  void Receive(const v1::KeptPiece& piece);
  void Receive(const v1::Predictions& predictions);
  void Receive(const v1::Rows& rows) { tables_->Receive(rows); }

  void LoadEarly(const v1::LoadEarly& order);

  // Sends a Report, or a Redo if the attempt can be tried again.
  void Work(const v1::DeviceWork& work);

  void EnableTrace() { timeline_.Enable(Timeline::Mode::kKeepApart); }

  // The task's metrics on the predictions received.
  v1::Report Score();

 private:
  // What the passes of one training attempt have in common.
  struct Attempt {
    const v1::DeviceWork& work;
    Exchanger& exchanger;
    std::vector<Pass> passes;
    double lr_factor = 0;
    // Its passes are not the whole batch in one.
    bool splits = false;
    // The counts were sent before forward, or need not be sent.
    bool counts_sent = false;
    WholeBatchNorm* batch_norm = nullptr;
  };

  // In trainer_step.cc.
  PendingReport Train(const v1::DeviceWork& work, Exchanger& exchanger);
  PendingReport TrainOn(Attempt& attempt);
  // Runs all passes but the first forward only.
  void CountLaterPasses(Attempt& attempt, const std::set<std::string>& empty_means);
  StepResult RunPass(Attempt& attempt, Pass& pass);
  void Backward(Attempt& attempt, const Pass& pass, const StepResult& result);
  PendingReport EndPass(const Attempt& attempt, const Pass& pass, const StepResult& result);
  // Leaves the attempt if there is a reason to.
  void ThrowIfInVain(const Exchanger& exchanger);
  double LrFactor(const v1::Assignment& assignment) const;

  void BeginAttempt(const v1::DeviceWork& work);
  // Calls `send_report`, and loads the next samples as soon as that doesn't hold it up.
  void ReportAndLoadAhead(const std::function<void()>& send_report);
  void AskToRedo(const v1::Assignment& assignment, const absl::Status& cause);
  void Answer(v1::DeviceEvent answer);
  PendingReport Evaluate(const v1::DeviceWork& work);
  Timeline::Scope Span(const char* name) { return {timeline_, lane_, name}; }
  void CheckShare(const v1::Assignment& assignment) const;
  void ReportProgress(std::string text);
  v1::Rows FetchRows(v1::Rows wanted);
  void SendRowGradients(double loss_scale);
  FlatModel::OnBucket BucketSender(double lr_factor);

  const c10::Device device_;
  MemoryGauge memory_;
  StreamToHub& hub_;
  const std::unique_ptr<Workload> workload_;
  TaskRunner runner_;
  PassLoader loader_;
  TaskStudy study_;
  SplitCheck check_;
  std::unique_ptr<FlatModel> flat_;
  std::unique_ptr<Tables> tables_;
  // That of the attempt under way.
  Exchanger* exchanger_ = nullptr;
  // Why the attempt under way must be redone.
  std::optional<v1::Redo::Cause> redo_;
  std::vector<std::string> unfrozen_;
  std::vector<std::string> predictions_;

  // The hub names the lane.
  const std::string lane_;
  Timeline timeline_;
  // How long loading has held up the attempt under way, and the last loading after a report.
  double data_seconds_ = 0;
  double data_ahead_seconds_ = 0;
  int64_t ahead_begin_ = 0;
  int64_t ahead_end_ = 0;
};

}  // namespace gradsum
