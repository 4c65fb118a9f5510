#pragma once

#include <functional>
#include <string>
#include <vector>

#include "gradsum/v1/step.pb.h"
#include "worker/model/task_runner.h"
#include "worker/verify/study.h"

// These functions throw.

namespace gradsum {

struct EvaluationHandlers {
  // Gets the predictions a few MiB at a time, in order. An unreadable sample's prediction is empty.
  std::function<void(v1::Predictions)> on_predictions;
  std::function<void(const SampleRequest&, const Measurement::Call&)> on_pass = [](auto&&...) {};
};

// The calls of the step on `unit`, which is one of the PassesOver an evaluation's share. There are
// several only where that is a batch for a whole-batch loss.
std::vector<v1::Range> EvaluationPassesOver(const TaskRunner& runner, const TaskStudy& study,
                                            v1::Range unit, int64_t pass_size);

// Evaluates `share`, which must be a slice of EvaluationSet, without gradients, and leaves the
// model as it was.
v1::Report EvaluateShare(TaskRunner& runner, TaskStudy& study, const v1::Range& share,
                         int64_t pass_size, const EvaluationHandlers& handlers);

// The task's own metrics on `predictions`, and the plain attributes that computing them has set.
v1::Report ScorePredictions(TaskRunner& runner, std::vector<std::string> predictions);

// Evaluates and scores the first `samples` of the evaluation set on this device alone.
v1::Report EvaluateAlone(TaskRunner& runner, TaskStudy& study, int64_t samples, int64_t pass_size);

// Throws what would otherwise show only after the first epoch: that the step fails on `pass_size`
// evaluation samples, or that evaluation lacks a figure that checkpoint.best or early_stop names.
void TryEvaluationEarly(TaskRunner& runner, TaskStudy& study, int64_t pass_size);

}  // namespace gradsum
