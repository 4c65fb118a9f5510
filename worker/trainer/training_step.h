#pragma once

#include <set>
#include <string>
#include <vector>

#include "worker/model/batch_norm.h"
#include "worker/model/task_runner.h"
#include "worker/model/terms.h"
#include "worker/trainer/batch_loss_share.h"
#include "worker/trainer/exchanger.h"
#include "worker/trainer/pass_loader.h"
#include "worker/trainer/reducer.h"
#include "worker/verify/split_check.h"
#include "worker/verify/study.h"

namespace gradsum {

// One device's part of one attempt at a training step. Run shows it from top to bottom. Throws.
class TrainingStep {
 public:
  // The device's lasting parts.
  struct Parts {
    TaskRunner& runner;
    PassLoader& loader;
    TaskStudy& study;
    SplitCheck& check;
    Reducer& reducer;
    Timeline& timeline;
    // Tells the agent of a bucket.
    std::function<Reducer::OnBucket(double lr_factor)> bucket_sender;
    // False where the shards hold the weights.
    bool keeps_parameter_changes = false;
  };

  // If the attempt has to be redone, `redo` gets the cause, and Run may end with an exception.
  TrainingStep(Parts parts, const v1::DeviceWork& work, Exchanger& exchanger, v1::Redo& redo);

  // The result must be called before this object is destroyed. It may wait for a GPU.
  PendingReport Run();

  // How long loading samples has held the step up.
  double data_seconds() const { return data_seconds_; }

 private:
  // Returns false if the coordinator must first hear where the epoch ends.
  bool LoadPasses();
  // Runs all passes but the first forward only, for their counts and gathered values.
  void RehearseLaterPasses(const std::set<std::string>& empty_means);
  StepResult RunPass(Pass& pass, WholeBatchNorm* batch_norm);
  void RunBatchLoss(const StepResult& first_pass, WholeBatchNorm* batch_norm);
  void Backward(const Pass& pass, const StepResult& result, WholeBatchNorm* batch_norm);
  PendingReport EndPass(const Pass& pass, const StepResult& result);
  bool must_redo() const { return redo_.cause() != v1::Redo::CAUSE_UNSPECIFIED; }
  // Leaves the attempt if it was dropped or has to be redone.
  void ThrowIfAborted();
  Timeline::Scope Span(const char* name) { return {parts_.timeline, "", name}; }

  const Parts parts_;
  TaskRunner& runner_ = parts_.runner;
  const v1::DeviceWork& work_;
  Exchanger& exchanger_;
  v1::Redo& redo_;

  std::vector<Pass> passes_;
  v1::StreamNotes stream_;
  BatchLossShare batch_loss_{runner_, work_.alone() ? nullptr : &exchanger_.collective(),
                             work_.assignment()};
  bool has_rehearsed_ = false;
  double lr_factor_ = 0;
  double data_seconds_ = 0;
  // The passes are not the whole batch in one.
  bool splits_ = false;
  // The counts were sent before forward, or need not be sent.
  bool counts_sent_ = false;
};

}  // namespace gradsum
